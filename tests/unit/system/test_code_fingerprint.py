"""The source files and the parts of them that a code fingerprint covers."""

from utils.system import code_fingerprint


def test_digests_cover_imports_but_not_comments_or_messages(tmp_path):
    (tmp_path / "parts").mkdir()
    (method := tmp_path / "method.py").write_text("from parts import pool\nimport torch")

    def compute_digests(source):
        (tmp_path / "parts/pool.py").write_text(source)
        return code_fingerprint.compute_file_digests(str(method))

    first = compute_digests("size = 1\nraise ValueError('a')")
    assert first == compute_digests(
        '"""Doc."""\nsize  =  1  # rows\nlog.info("b")\nraise ValueError("b")'
    )
    assert first.items() - compute_digests("size = 2\nraise ValueError('a')").items() == {
        ("./parts/pool.py", first["./parts/pool.py"])
    }


def test_digests_cover_scenario_code_but_no_other_method():
    files = code_fingerprint.compute_file_digests("l2p").keys()
    assert {"utils/data/scenarios.py", "utils/data/si_blurry.py", "utils/data_manager.py"} <= files
    assert not any(name.startswith("utils/report") or "coda" in name for name in files)


def test_installed_package_digests_a_user_module_named_utils(tmp_path, monkeypatch):
    monkeypatch.setattr(code_fingerprint, "PACKAGE", "iprompt.")
    (file := tmp_path / "mine.py").write_text("from utils import rate")
    (tmp_path / "utils.py").write_text("rate = 1")
    before = code_fingerprint.compute_file_digests(str(file))
    (tmp_path / "utils.py").write_text("rate = 2")
    assert code_fingerprint.compute_file_digests(str(file)) != before
