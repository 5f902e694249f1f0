import datetime

import pytest

import moorage
from tests.support.processes import held_until, until


def test_needs_and_names_as_people_type_them(tmp_path):
    with moorage.local(simulate="Tesla T4, H100") as client:
        assert client.options(needs="A100|H100").submit(abs, -1).result() == 1
        with pytest.raises(moorage.InvalidValue, match="Name the card"):
            client.options(needs="num_gpus=0.5")

        half = client.options(needs="t4:0.5", timeout=datetime.timedelta(hours=1))
        both = [half.run(held_until(tmp_path / "gate")) for _ in range(2)]
        until(lambda: all(job.info().state == "running" for job in both))
        assert {job.info().worker for job in both} == {both[0].info().worker}
        (tmp_path / "gate").touch()
        assert [job.result() for job in both] == [0, 0]

        name = "e\u0301quipe\xa0\U0001f9d1\u200d\U0001f52c"
        stored = "\xe9quipe \U0001f9d1\u200d\U0001f52c"
        job = client.options(name=name, tags=[name], needs="gpus=0").submit(abs, 0)
        assert job.result() == 0
        for typed in (name, stored):
            assert [(j.id, j.name) for j in client.jobs(name=typed, tags=[typed])] == [
                (job.id, stored)
            ]
