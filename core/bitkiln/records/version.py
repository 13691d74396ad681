"""Version numbers of the package and of the files that it owns."""

VERSION = "0.1.0"
REPORT_VERSION = 1
WORK_VERSION = 2
REPORT_FILE = "bitkiln-report.json"
