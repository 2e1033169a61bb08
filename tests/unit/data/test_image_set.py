"""Tests for the matching of class names."""

from utils.data.image_set import match_names


def test_only_single_letter_class_names_are_case_sensitive():
    assert match_names(["A", "b", "Cat"], ["a", "b", "cat"]) == {"b": "b", "Cat": "cat"}
