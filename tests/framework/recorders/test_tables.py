from noisyrl.framework.recorders.tables import Table


def test_a_new_column_leaves_earlier_rows_blank(tmp_path):
    table = Table(tmp_path / "t.csv", ["step"], 0)
    for row in [{"step": 1}, {"step": 2, "loss": 0.5}, {"step": 3}]:
        table.append_mapping(row)
    table.flush()
    assert (tmp_path / "t.csv").read_bytes() == b"step,loss\n1,\n2,0.5\n3,\n"


def test_reopening_drops_rows_and_columns_added_after_the_checkpoint(tmp_path):
    (tmp_path / "t.csv").write_text("step,loss\n1,\n2,\n3,0.5\n4,0.")
    Table(tmp_path / "t.csv", ["step"], 2)
    assert (tmp_path / "t.csv").read_bytes() == b"step\n1\n2\n"


def test_missing_rows_are_reported(tmp_path, caplog):
    (tmp_path / "t.csv").write_text("step\n1\n")
    assert Table(tmp_path / "t.csv", ["step"], 3).row_count == 1
    assert "is missing 2 of its 3 rows" in caplog.text
