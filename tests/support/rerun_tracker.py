"""Track Streamlit's script runs through a page's WebSocket messages."""

from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg


class RerunTracker:
    """Detect a requested run before it starts. The DOM shows a run only after the server has responded."""

    def __init__(self, page):
        self._is_requested = False
        self._is_running = False
        page.on("websocket", self._attach_websocket)

    @property
    def is_idle(self):
        """Whether every requested run has finished. Periodic runs of a fragment are ignored."""
        return not (self._is_requested or self._is_running)

    def _attach_websocket(self, websocket):
        self._is_requested = False
        self._is_running = False
        websocket.on("framesent", self._handle_sent_frame)
        websocket.on("framereceived", self._handle_received_frame)

    def _handle_sent_frame(self, payload):
        message = BackMsg.FromString(payload)
        if message.HasField("rerun_script") and not message.rerun_script.is_auto_rerun:
            self._is_requested = True

    def _handle_received_frame(self, payload):
        message = ForwardMsg.FromString(payload)
        if message.HasField("new_session") and self._is_requested:
            self._is_requested = False
            self._is_running = True
        elif message.HasField("script_finished") and message.script_finished != ForwardMsg.FINISHED_EARLY_FOR_RERUN:
            self._is_running = False
