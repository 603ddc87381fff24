"""The SLURM script in docs/scaling.md, run on the loopback interface."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gmb.cluster import open_cluster
from gmb.errors import ClusterError
from gmb.progress import ignore_progress

pytest.importorskip("distributed")

# Replaces `gmb` in the script: connects as --scheduler does, then with no TLS, then with no client certificate.
CLIENT = """
import ssl, sys
import dask
from distributed import Client, Security
from gmb.cluster import open_cluster
from gmb.progress import ignore_progress

url = sys.argv[-1]
with open_cluster(url, ignore_progress) as cluster:
    print(*cluster.get_thread_counts())
ca_file = dask.config.get("distributed.comm.tls.ca-file")
attempts = {
    url.replace("tls:", "tcp:"): Security(require_encryption=False),
    url: Security(tls_ca_file=ca_file, tls_client_cert=None, tls_client_key=None),
}
for attempt, security in attempts.items():
    try:
        Client(attempt, security=security, timeout=1)
        print("accepted")
    except Exception:
        print("rejected")
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt" or not shutil.which("openssl"), reason="needs sh and openssl")
def test_slurm_script_accepts_only_clients_with_its_certificate(tmp_path):
    page = (Path(__file__).parents[2] / "docs/scaling.md").read_text("utf-8")
    script = re.search(r"```sh\n(#!/bin/sh\n#SBATCH.*?)```", page, re.DOTALL)[1]
    stubs = {
        "hostname": "#!/bin/sh\necho 127.0.0.1",
        "srun": '#!/bin/sh\nexec "$@"',
        "gmb": f"#!{sys.executable}{CLIENT}",
    }
    for name, source in stubs.items():
        (tmp_path / name).write_text(source)
        (tmp_path / name).chmod(0o755)
    search_path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": search_path, "HOME": str(tmp_path)}
    result = subprocess.run(["sh", "-c", script], env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    worker_url, *outcomes = result.stdout.split()
    assert worker_url.startswith("tls://127.0.0.1:")
    assert outcomes == ["rejected", "rejected"]
    assert list(tmp_path.glob(".gmb-cluster-*")) == []


def test_tls_url_without_certificate_names_the_variables():
    with pytest.raises(ClusterError, match="TLS__CLIENT__CERT"), open_cluster("tls://127.0.0.1:0", ignore_progress):
        pass
