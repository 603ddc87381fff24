"""Authentication and access control of the dashboard's HTTP server."""

import http.client
import socket
import subprocess
from urllib.parse import urlsplit

import pytest

from dashboard.server.auth import AccessTokens
from tests.support.commands import GMB_COMMAND

WEBSOCKET_HEADERS = {
    "Upgrade": "websocket",
    "Connection": "Upgrade",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "A" * 22 + "==",
}


def send_get_request(url, path, headers=()):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("GET", path, headers=dict(headers))
    return connection.getresponse()


@pytest.fixture(scope="module")
def cookie(dashboard_url):
    set_cookie_header = send_get_request(dashboard_url, f"/?{urlsplit(dashboard_url).query}").getheader("set-cookie")
    assert "HttpOnly" in set_cookie_header
    assert "SameSite=Strict" in set_cookie_header
    return {"Cookie": set_cookie_header.partition(";")[0]}


@pytest.mark.parametrize(
    "path", ["/", "/train", "/?token=", "/?token=%C3%A9", "/_stcore/health", "/gmb/tiles/a/1/0/0", "/gmb/static/map.js"]
)
def test_request_without_token_is_unauthorized(dashboard_url, path):
    assert send_get_request(dashboard_url, path).status == 401


def test_cookie_authorizes_pages_and_websockets(dashboard_url, cookie):
    assert send_get_request(dashboard_url, "/", cookie).status == 200
    assert send_get_request(dashboard_url, "/_stcore/stream", WEBSOCKET_HEADERS | cookie).status == 101
    assert send_get_request(dashboard_url, "/_stcore/stream", WEBSOCKET_HEADERS).status == 403


@pytest.mark.parametrize("path", ["/", "/gmb/static/map.js"])
@pytest.mark.parametrize(
    "header", [{"Host": "example.org"}, {"Host": "127.0.0.1.example.org"}, {"Origin": "http://127.0.0.1:1"}]
)
def test_foreign_host_or_origin_is_forbidden(dashboard_url, cookie, path, header):
    assert send_get_request(dashboard_url, path, cookie | header).status == 403


@pytest.mark.parametrize(
    ("path", "expected_status"),
    [
        ("/gmb/tiles/..%2Fworkspace.json/1/0/0", 400),
        ("/gmb/tiles/workspace.json/1/0/0", 404),
        ("/gmb/downloads/workspace.json", 404),
        ("/gmb/static/../app.py", 400),
    ],
)
def test_url_with_file_path_serves_no_file(dashboard_url, cookie, path, expected_status):
    response = send_get_request(dashboard_url, path, cookie)
    assert response.status == expected_status
    body = response.read()
    assert b"PAGE_ICONS" not in body
    assert b'"chosen"' not in body


def test_server_listens_only_on_loopback(dashboard_url):
    # A server on every interface would accept a connection here too.
    with pytest.raises(OSError, match=r"refused|timed out"):
        socket.create_connection(("127.0.0.2", urlsplit(dashboard_url).port), timeout=2)


def test_single_use_token_is_valid_once():
    access_tokens = AccessTokens()
    token = access_tokens.single_use_token
    assert access_tokens.authenticate_token(token)
    assert not access_tokens.authenticate_token(token)


@pytest.mark.slow
def test_port_in_use_is_reported(dashboard_url, workspace):
    port = str(urlsplit(dashboard_url).port)
    process = subprocess.run(
        [*GMB_COMMAND, "app", "--port", port, "--workspace", workspace.root], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert f"Port {port}" in process.stderr
    assert "Traceback" not in process.stderr
