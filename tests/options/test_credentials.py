"""No message, repr or pickle contains a credential. Every URL is on a loopback server."""

import copy
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import streampca
from streampca.dataset.vectors.vector_files import split_reference
from streampca.errors import redact, redact_url
from streampca.options.credentials import split_list_argument

SECRET = "DUMMYSECRET"
QUERY = f"?a=1,2&sig={SECRET}"
X = np.random.default_rng(0).normal(size=(40, 5))
TREND = np.arange(40.0)


class SignatureHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        return super().send_head() if self.path.endswith(QUERY) else self.send_error(403)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Serve the working directory to requests that have QUERY, and return HOST:PORT."""
    for name, values in {"x": X, "trend": TREND, "square": TREND**2, "factor": TREND[1:6]}.items():
        np.save(f"{name}.npy", values)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SignatureHandler, directory=tmp_path))
    address = f"127.0.0.1:{server.server_port}"
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    (thread := threading.Thread(target=server.serve_forever, args=(0.01,))).start()
    yield address
    server.shutdown()
    thread.join()
    server.server_close()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("fit s3://KEY:SECRET@bucket/x.npy", "s3 does not read from a URL"),
        ("fit s3://KEY:SECRET/SECRET@bucket/x.npy", "s3://bucket/x.npy has credentials"),
        ("fit s3://SECRET@bucket/x.npy", "s3 does not read from a URL"),
        ("fit zip://x.npy::s3://KEY:SECRET@bucket/x.zip", "s3 does not read from a URL"),
        ("fit x.npy --out s3://KEY:SECRET@bucket/run", "s3 does not read from a URL"),
        ("fit http://user:SECRET/SECRET@HOST/x.npy", "Percent-encode"),
        ("fit x.npy --storage-options key=a secret=SECRET", "secret=… matches no file"),
        ("fit --storage-options key=a secret=SECRET/SECRET x.npy", "secret=… matches no file"),
        ("fit --storage-options secret= SECRET x.npy", "after secret= matches no file"),
        ("transform --storage-options key=a secret=SECRET run x.npy -o s.npy", "matches no file"),
        ("fit x.npy --storage-options secret:SECRET", "must be a mapping"),
        ("fit x.npy --memory secret=SECRET", "memory cannot be 'secret=…'"),
        ("fit x.npy --scale=SECRET", "takes no value"),
        ("fit x.npy --center-by a --center-by secret=SECRET", "takes one value"),
        ("--storage-options=secret=SECRET fit x.npy", "is not a command"),
        ("export run secret:SECRET --out x.nc", "does not take"),
    ],
)
def test_shell_error_omits_secret(shell, host, arguments, expected_message):
    arguments = arguments.replace("SECRET", SECRET).replace("HOST", host)
    message = shell(*arguments.split(), status=2).err
    assert expected_message in message and SECRET not in message


@pytest.mark.parametrize(
    "arguments",
    [
        "s3://bucket/x.npy?sig=SECRET",
        "http://user:SECRET@HOST/x.npy",
        "x.npy --regress-out http://HOST/trend.npy?b=1,2&sig=SECRET",
    ],
)
def test_rejected_request_error_omits_secret(shell, host, arguments):
    arguments = arguments.replace("SECRET", SECRET).replace("HOST", host)
    message = shell("fit", *arguments.split(), status=1).err
    assert "Cannot read" in message and SECRET not in message


def test_existing_input_may_have_equals_sign(shell):
    np.save("year=2020.npy", X)
    shell("fit", "--storage-options", "anon=true", "year=20*.npy", "-k", 2)


@pytest.mark.parametrize(
    "settings",
    [
        "storage_options: {s3: {secret:SECRET}}",
        "storage_options: {secret=SECRET}",
        "storage_options: {secret: *SECRET}",
        "storage_options: {secret: !SECRET }",
        "storage_options: {secret: !SECRET!x }",
        "storage_options: {secret: 'a${SECRET'}",
        "storage_options: {secret: 'a${+SECRET}'}",
        "secret:SECRET",
        "out: {secret: SECRET}",
        "threads: [secret=SECRET]",
        "command: {secret: SECRET}",
        "regress_out: [t?a=1,2&sig=SECRET]",
    ],
)
def test_config_error_omits_secret(shell, settings):
    np.save("x.npy", X)
    output = "" if settings.startswith("out") else "out: run, "
    job = f"{{input: x.npy, {output}{settings.replace('SECRET', SECRET)}}}"
    Path("jobs.yaml").write_text(f"jobs:\n  - {job}\n")
    result = shell("run", "jobs.yaml", status=1 if "regress_out" in settings else 2)
    assert SECRET not in result.out + result.err


@pytest.mark.parametrize(
    ("text", "expected_items"),
    [
        ("time, obs/depth,", ["time", " obs/depth"]),
        ("http://h/v.npy,time", ["http://h/v.npy", "time"]),
        ("time,http://h/v.npy?a=1,2&b=3,4", ["time", "http://h/v.npy?a=1,2&b=3,4"]),
        ("http://h/v?a=1,2,http://h/w?a=3,4", ["http://h/v?a=1,2", "http://h/w?a=3,4"]),
        ("http://user:a,b@h/v.npy,time", ["http://user:a,b@h/v.npy", "time"]),
    ],
)
def test_split_list_argument_keeps_urls_whole(text, expected_items):
    assert split_list_argument(text) == expected_items


@pytest.mark.parametrize("url", ["http://host:80/a@2x.npy", "http://[::1]/a@b", "s3://b/a:b@c"])
def test_redaction_keeps_at_sign_in_path(url):
    assert redact_url(url) == redact(url) == url


def test_signed_url_with_commas_is_one_vector(shell, host):
    url = f"http://{host}/trend.npy{QUERY}"
    shell("fit", "x.npy", "--regress-out", url, "--regress-out", "square.npy", "-k", 2, "-o", "run")
    design = np.vander(TREND, 3)
    residuals = X - design @ np.linalg.lstsq(design, X)[0]
    expected = np.linalg.eigvalsh(np.cov(residuals.T))[::-1][:2]
    np.testing.assert_allclose(streampca.load("run").explained_variance, expected)
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize("as_list", [False, True])
def test_estimator_pickle_and_repr_omit_secret(host, as_list):
    url = f"http://{host}/trend.npy{QUERY}"
    estimator = streampca.PCA(2, feature_multiplier=f"http://{host}/factor.npy{QUERY}")
    estimator.set_params(regress_out=[url] if as_list else url, storage_options={"secret": SECRET})
    assert SECRET not in repr(estimator)
    estimator = clone(estimator.set_params(storage_options=None)).fit(X)
    pipeline = make_pipeline(estimator)
    assert SECRET not in repr(pipeline) + pipeline._repr_html_() + repr(estimator.model_)
    assert SECRET.encode() not in pickle.dumps(estimator) + pickle.dumps(estimator.model_)
    restored = pickle.loads(pickle.dumps(estimator))
    np.testing.assert_array_equal(restored.components_, estimator.components_)
    with pytest.raises(streampca.InputError, match="removed when it was pickled"):
        restored.fit(X)


def test_accumulator_pickle_omits_secret(host):
    accumulator = streampca.Accumulator(feature_multiplier=f"http://{host}/factor.npy{QUERY}")
    data = pickle.dumps(accumulator.update(f"http://{host}/x.npy{QUERY}"))
    assert SECRET.encode() not in data + repr(accumulator).encode()
    assert pickle.loads(data).update(X).finish(2).n_samples == 2 * len(X)


@pytest.mark.parametrize("suffix", ["w.npy?token=id:abc", "w.nc?sig=x&se=2027-01-01T10:00:00Z"])
def test_colon_in_a_query_is_not_a_name_separator(suffix):
    url = f"http://127.0.0.1/{suffix}"
    assert split_reference(url) == (url, None)


def test_unknown_name_after_a_query_is_not_echoed(host):
    np.savez("vectors.npz", trend=TREND, square=TREND**2)
    url = f"http://{host}/vectors.npz{QUERY}"
    streampca.fit(X, 2, sample_weight=f"{url}:trend")
    with pytest.raises(streampca.OptionError, match="%3A") as error:
        streampca.fit(X, 2, sample_weight=f"{url}:{SECRET}")
    assert SECRET not in str(error.value)


@pytest.mark.parametrize(
    "settings", [f"secret={SECRET}", [f"secret={SECRET}"], MappingProxyType({"secret": SECRET})]
)
def test_estimator_masks_storage_options_and_copies_keep_them(settings):
    estimator = streampca.PCA(2, storage_options=settings)
    for duplicate in (estimator, clone(estimator), copy.copy(estimator), copy.deepcopy(estimator)):
        assert SECRET not in repr(duplicate) + repr(make_pipeline(duplicate))
        assert duplicate.fit(X).storage_options == settings
