"""Judging data sets and exported files: audits, scores, statistics, robustness and explanations."""
