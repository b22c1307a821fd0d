"""A fit as text, as HTML for a notebook, and as a page. Only `report` loads matplotlib."""

from vpcca.pages.page import report
from vpcca.pages.summary import fit_html, fit_text

__all__ = ["fit_html", "fit_text", "report"]
