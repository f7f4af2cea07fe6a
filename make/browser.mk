# The report's tests need a Chromium or Chrome: the one that $CHROME names, or one on PATH.
BROWSERS := $(CHROME) chromium chromium-browser google-chrome google-chrome-stable chrome

.PHONY: browser
browser:
	@for name in $(BROWSERS); do command -v "$$name" >/dev/null && exit 0; done; \
	command -v apt-get >/dev/null || { echo "Install Chromium or Chrome, and put it on PATH or in CHROME."; exit 1; }; \
	[ "$$(id -u)" = 0 ] || as_root=sudo; \
	$$as_root apt-get update -qq && \
	$$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium
