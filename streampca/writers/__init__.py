"""Output formats, and publishing on disks and in object stores."""
