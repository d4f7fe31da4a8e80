"""The dashboard's page, and the policy under which it can load nothing but its own data."""

import base64
import hashlib
import re
from importlib.resources import files

PAGE = files("warmturn.observe").joinpath("dashboard.html").read_text("utf-8")


def _digest(tag: str) -> str:
    (source,) = re.findall(f"<{tag}>(.*?)</{tag}>", PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


POLICY = "; ".join(
    [
        "default-src 'none'",
        f"script-src {_digest('script')}",
        f"style-src {_digest('style')}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no string can be parsed as HTML
    ]
)
