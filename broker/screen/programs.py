"""How the browser and the window manager are set up, so that neither is a way to the profile or to a shell."""

import json

from broker.config.screen import ScreenConfig
from broker.sandbox import socks

BROWSER = (
    "chromium",
    f"--proxy-server=socks5://127.0.0.1:{socks.PORT}",
    "--proxy-bypass-list=<-loopback>",
    *("--no-first-run", "--password-store=basic", "--hide-crash-restore-bubble", "--disable-auto-reload"),
    *("--disable-gpu", "--disable-smooth-scrolling", "--disable-breakpad"),
    # Its own calls home would fill the audit log, and be reported to the agent as refused.
    *("--disable-background-networking", "--disable-component-update", "--component-updater=url-source=about:blank"),
)
BROWSERS_OWN_HOSTS = ("redirector.gvt1.com", "connectivitycheck.gstatic.com")
"""In spite of these settings, it asks for downloads of its own, and looks for a captive portal after a TLS error."""
WINDOW_MANAGER = ("openbox", "--config-file", "/run/screen/openbox.xml")

_BLOCKED = 2
_BROWSER_POLICY = {
    # Each of these would let whoever has the keyboard read the cookies, or send them off.
    # Chromium leaves its own pages out of the wildcard.
    "URLBlocklist": ["*", "chrome://*", "chrome-untrusted://*", "devtools://*", "javascript://*", "view-source:*"],
    "URLAllowlist": [
        "http://*",
        "https://*",
        "ws://*",
        "wss://*",
        "blob:*",
        "data:*",
        "about:blank",
        "chrome://newtab",
    ],
    "DeveloperToolsAvailability": _BLOCKED,
    "AllowFileSelectionDialogs": False,
    "DownloadRestrictions": 3,
    "ExtensionInstallBlocklist": ["*"],
    "PrintingEnabled": False,
    "EditBookmarksEnabled": False,
    # These would keep what a person types, or send it somewhere.
    "PasswordManagerEnabled": False,
    "PasswordLeakDetectionEnabled": False,
    "AutofillAddressEnabled": False,
    "AutofillCreditCardEnabled": False,
    "SavingBrowserHistoryDisabled": True,
    "DefaultSearchProviderEnabled": False,
    "SearchSuggestEnabled": False,
    "NetworkPredictionOptions": _BLOCKED,
    "SpellcheckEnabled": False,
    "TranslateEnabled": False,
    # A page that fills the screen could draw an address bar of its own.
    "FullscreenAllowed": False,
    "IncognitoModeAvailability": 1,
    "BrowserSignin": 0,
    "SyncDisabled": True,
    "BrowserAddPersonEnabled": False,
    "BrowserGuestModeEnabled": False,
    "BrowserNetworkTimeQueriesEnabled": False,
    "SafeBrowsingProtectionLevel": 0,
    "MetricsReportingEnabled": False,
    "DefaultBrowserSettingEnabled": False,
    "CommandLineFlagSecurityWarningsEnabled": False,
    "BackgroundModeEnabled": False,
    "BookmarkBarEnabled": False,
    "NewTabPageLocation": "about:blank",
}
# Windows fill the screen. There is no menu, which would start programs. A binding for clicks inside a window would
# delay them, and the keys that follow would overtake them.
_OPENBOX = """\
<openbox_config xmlns="http://openbox.org/3.4/rc">
  <desktops><number>1</number></desktops>
  <applications><application type="normal"><decor>no</decor><maximized>yes</maximized></application></applications>
  <keyboard>
    <keybind key="A-Tab"><action name="NextWindow"/></keybind>
    <keybind key="A-F4"><action name="Close"/></keybind>
  </keyboard>
  <mouse>
    <context name="Close"><mousebind button="Left" action="Click"><action name="Close"/></mousebind></context>
  </mouse>
</openbox_config>
"""


def files(settings: ScreenConfig) -> dict[str, str]:
    """What the sandbox finds, by path."""
    policy = _BROWSER_POLICY | {"CACertificates": settings.authorities}
    return {
        "/etc/chromium/policies/managed/broker.json": json.dumps(policy),
        # Debian's launcher fails if this folder is missing or empty.
        "/etc/chromium.d/README": "",
        WINDOW_MANAGER[-1]: _OPENBOX,
    }
