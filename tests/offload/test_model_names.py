import json
import shutil

import pytest

from tests.support.rig import tokens
from warmturn.cli import cache
from warmturn.offload.folder import DiskFolder
from warmturn.offload.model_names import FILE, read_names


def listed(capsys, folder, as_json=True):
    capsys.readouterr()
    cache.ls(folder, as_json)
    printed = capsys.readouterr().out
    return json.loads(printed) if as_json else printed


def test_ls_names_each_model_and_prune_takes_a_name(on_disk, folder_of, capsys):
    for family in ("llama", "all_three"):
        (rig := on_disk(family)).run(tokens(100))
        rig.close()
    folder = on_disk.folder.parent
    llama, hybrid = (str(folder_of(family)) for family in ("llama", "all_three"))
    assert {row["name"] for row in listed(capsys, folder)} == {llama, hybrid}
    assert f"{llama} (bfloat16 KV)" in listed(capsys, folder, as_json=False)
    assert (folder / FILE).stat().st_mode & 0o777 == 0o600
    cache.prune(folder, model=llama)
    assert [row["name"] for row in listed(capsys, folder)] == [hybrid]
    cache.prune(folder, max_size="0")
    assert not (folder / FILE).exists()


@pytest.mark.parametrize("content", [None, b"\xff{", b'{"a": 1}'])
def test_folder_without_names_lists_and_gains_them_when_it_is_served(on_disk, capsys, content):
    first = (rig := on_disk("llama")).run(tokens(100))
    rig.close()
    folder = on_disk.folder.parent
    (folder / FILE).unlink(missing_ok=True)
    if content:
        (folder / FILE).write_bytes(content)
    assert [row["name"] for row in listed(capsys, folder)] == [None]
    assert "unknown until" in listed(capsys, folder, as_json=False)
    assert on_disk("llama").run(first.history).cached
    assert listed(capsys, folder)[0]["name"]


def test_name_stays_text_and_survives_the_loss_of_the_folder(tmp_path, capsys):
    folder = DiskFolder(tmp_path / "tier")
    folder.recover()
    folder.name_model(bytes(16), "a\x1b[2J\udcff")
    shutil.rmtree(tmp_path / "tier")
    folder.recover()
    folder.close()
    assert list(read_names(tmp_path / "tier")) == ["0" * 16]
    (folder.path / f"{'0' * 16}-f1-{'0' * 16}-{'0' * 32}").touch()
    assert listed(capsys, tmp_path / "tier", as_json=False).endswith("a\\x1b[2J\ufffd\n")
