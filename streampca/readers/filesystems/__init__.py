"""Read the bytes and versions of files on local disks, at URLs and in zip archives."""
