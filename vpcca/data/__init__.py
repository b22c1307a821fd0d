"""The user's data: aligning it, checking it, scaling it, and giving results its names back."""

from vpcca.data.annotate import write_back
from vpcca.data.dataset import Dataset
from vpcca.data.schema import Schema
from vpcca.data.view_schema import ViewSchema
from vpcca.data.views import Views

__all__ = ["Dataset", "Schema", "ViewSchema", "Views", "write_back"]
