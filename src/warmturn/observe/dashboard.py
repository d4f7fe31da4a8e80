"""The dashboard's page, and the policy under which it can load nothing but its own data."""

import base64
import hashlib
import html
import re
from importlib.resources import files

PAGE = files("warmturn.observe").joinpath("dashboard.html").read_text("utf-8")


def locked(problem: str) -> str:
    """The page for a viewer without the key. It has the dashboard's head, and so its style."""
    return f"""{PAGE[: PAGE.index("<body>")]}<body>
<header><h1>warmturn</h1></header>
<section id="locked">
  <h2>The dashboard needs a key</h2>
  <p class="alarm">The server says: {html.escape(problem)}.</p>
  <p>When the browser asks, give any user name. The password is the server's
    <code>--admin-key</code>, or its <code>--api-key</code> if it has no admin key.</p>
  <p><a href="dashboard">Sign in</a></p>
</section>
</body>
</html>
"""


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
