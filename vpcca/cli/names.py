"""What a heading or a label says about the thing that it names."""

from __future__ import annotations

import re
from collections.abc import Sequence

SAMPLE_WORDS = "sample|patient|subject|participant|individual|donor|specimen|animal|barcode|row"
FEATURE_WORDS = (
    "gene|feature|probe|probeset|transcript|protein|peptide|metabolite|cpg|otu|asv|taxon|symbol|"
    "ensembl|ensemblgene|entrez|entrezgene|hugo|hgnc|variable"
)
ID_WORDS = "ids?|names?|no|nr|number|symbol"
ANNOTATION_WORDS = (
    "(?:gene|transcript|exon|chrom|tx|effective|eff)?(?:start|end|stop|length|width)(?:position)?|"
    "chr|chrom|chromosome(?:name)?|seqnames|strand|pos|position|gc(?:content)?|description|"
    "(?:gene)?biotype|genetype"
)
FEATURE_IDS = re.compile(
    rf"(?:ENS[A-Z]*[GTP]|[NX][MRP]_|FBgn|WBGene|AT\dG|ILMN_|cg)\d{{5}}|\d+_(?:\w_)?at$|"
    rf"(?i:(?:{FEATURE_WORDS})[\W_]?\d+$|[a-z]{{3}}-(?:mir|let)-)|chr\w+[:_-]\d+"
)
SAMPLE_IDS = re.compile(
    rf"(?:{SAMPLE_WORDS}|s|ctrl|control|treated)[\W_]?\d+$|(?:GSM|[SED]RR)\d{{5}}|TCGA\W|GTEX\W|"
    r".*\.[bs]am$|.*[ACGT]{14}",
    re.IGNORECASE,
)
# Gene symbols have no one form, but any long list of them has members of these families.
GENE_FAMILIES = re.compile(
    r"(?:(RPL|RPS|ZNF|ZFP|SLC|TMEM|FAM|LINC|KRT|COL|CXCL|CCL|CYP|ABC[A-G]|HOX[A-D]|IL|MMP|CDK|TP)"
    r"\d|(MT-|HLA-|ACTB$|GAPDH$|MYC$|EGFR$|PTEN$|BRCA|ESR1$|ERBB))",
    re.IGNORECASE,
)
FEWEST_FAMILIES = 3


def names_features(heading: object) -> bool:
    """Whether a label column's heading is one like "gene" or "Probe ID"."""
    return bool(re.fullmatch(f"(?:{FEATURE_WORDS})s?(?:{ID_WORDS})?|idref", _squashed(heading)))


def names_samples(heading: object) -> bool:
    return bool(re.fullmatch(f"(?:{SAMPLE_WORDS})s?(?:{ID_WORDS})?", _squashed(heading)))


def names_labels(heading: str) -> bool:
    """Whether a heading is one like "sample", "PatientID" or "gene"."""
    is_general = _squashed(heading) in ("id", "index", "name", "unnamed0")
    ends_in_id = re.search(r"(?:[a-z]I[Dd]|[\W_](?i:id))$", heading)
    return bool(ends_in_id) or is_general or names_samples(heading) or names_features(heading)


def describes_features(heading: object) -> bool:
    """Whether a heading is one like "Start", "Length" or "gene_name", which is never a sample."""
    return bool(re.fullmatch(ANNOTATION_WORDS, _squashed(heading))) or names_features(heading)


def look_like_features(labels: Sequence[object]) -> bool:
    found = (GENE_FAMILIES.match(str(label)) for label in labels)
    families = {(match[1] or match[2]).upper() for match in found if match}
    return len(families) >= FEWEST_FAMILIES or _mostly(FEATURE_IDS, labels)


def look_like_samples(labels: Sequence[object]) -> bool:
    return _mostly(SAMPLE_IDS, labels)


def _mostly(pattern: re.Pattern[str], labels: Sequence[object]) -> bool:
    return 3 * sum(bool(pattern.match(str(label))) for label in labels) > 2 * len(labels)


def _squashed(heading: object) -> str:
    return re.sub(r"[\W_]", "", str(heading)).lower()
