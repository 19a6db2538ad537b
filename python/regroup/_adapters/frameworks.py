"""Hugging Face's Trainer and Lightning."""

from __future__ import annotations


def adapt() -> None:
    pass
