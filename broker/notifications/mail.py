"""Sends a message by SMTP."""

import smtplib
import ssl
from email.message import EmailMessage
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

from broker.config.operations import TargetConfig
from broker.util.environment import LOOPBACK

MAX_SUBJECT_CHARS = 150


def send(target: TargetConfig, message_id: str, text: str, timeout_s: float) -> tuple[str | None, bool]:
    """Blocks. Returns what went wrong, and whether trying again is of no use."""
    url, tls = urlsplit(target.url.get_secret_value()), ssl.create_default_context()
    host = url.hostname or ""
    try:
        server = (
            smtplib.SMTP_SSL(host, url.port or 465, timeout=timeout_s, context=tls)
            if url.scheme == "smtps"
            else smtplib.SMTP(host, url.port or 587, timeout=timeout_s)
        )
        with server:
            if url.scheme == "smtp" and host not in LOOPBACK:
                server.starttls(context=tls)
            if url.username:
                server.login(unquote(url.username), unquote(url.password or ""))
            refused = server.send_message(_message(target, message_id, text))
    except smtplib.SMTPRecipientsRefused as error:
        return f"The mail server refused {', '.join(error.recipients)}.", all(
            c >= 500 for c, _ in error.recipients.values()
        )
    except smtplib.SMTPResponseException as error:
        return f"The mail server answered {error.smtp_code}.", error.smtp_code >= 500
    except OSError as error:
        return f"The mail was not sent: {error}", False
    # The others have it, and would get it again.
    return (f"The mail server refused {', '.join(refused)}.", True) if refused else (None, False)


def _message(target: TargetConfig, message_id: str, text: str) -> EmailMessage:
    message, sender = EmailMessage(), target.sender or ""
    message["From"], message["To"] = sender, ", ".join(target.to)
    message["Subject"] = f"Harness Broker: {text.splitlines()[0][:MAX_SUBJECT_CHARS]}"
    message["Date"], message["Message-ID"] = formatdate(), f"<{message_id}@{sender.rpartition('@')[2]}>"
    message["Auto-Submitted"] = "auto-generated"
    message.set_content(text, cte="quoted-printable")
    return message
