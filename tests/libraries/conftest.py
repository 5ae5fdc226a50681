import os
import tempfile

# Ultralytics would otherwise install packages, report its use, and write settings to the home folder.
_SETTINGS = tempfile.TemporaryDirectory()
os.environ |= {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": _SETTINGS.name}


def pytest_unconfigure():
    _SETTINGS.cleanup()
