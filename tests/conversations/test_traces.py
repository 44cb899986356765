"""What is deleted or encoded leaves no readable trace in any index, not even before a vacuum."""

import pytest

from stepstore import Stepstore
from tests.conversations.graphs import chat, user
from tests.released.samples import read_sample, run_psql
from tests.support.codecs import ENCRYPTING
from tests.support.servers import Sql

INDEX_FILES = """
SELECT c.relname, pg_read_binary_file(pg_relation_filepath(c.oid)) AS data FROM pg_class c
WHERE c.relkind = 'i' AND c.relnamespace = 'stepstore'::regnamespace
"""


async def indexes_with(sql, *texts):
    await sql("VACUUM")
    await sql("CHECKPOINT")
    files = await sql(INDEX_FILES)
    return {file["relname"] for file in files for text in texts if text.encode() in file["data"]}


@pytest.mark.parametrize("job", ["erase", "prune", "delete", "rekey"])
async def test_no_index_keeps_a_word_a_label_or_an_id(job, store, open_store, sql):
    await chat(store, "жук-7", user("I have porphyria"), user_id="zsuzsanna")
    await chat(store, "other", user("Hello"))
    for search in ("porphyria", "zsuzsanna", "ЖУК"):
        assert len(await store.history.sessions(search=search)) == 1
    if job == "erase":
        await store.erase("жук-7", apply=True)
    elif job == "prune":
        await store.prune(older_than="0s", apply=True)
    elif job == "delete":
        await store.checkpointer().adelete_thread("жук-7")
    else:
        await (await open_store(data_converter=ENCRYPTING)).rekey()
    assert await store.history.sessions(search="porphyria") == []
    assert await indexes_with(sql, "porphyria", "zsuzsanna", "жук") == set()


async def test_migrating_removes_what_an_earlier_release_left_in_its_indexes(new_database):
    sql = Sql(await new_database("template0"))
    run_psql(sql.url, read_sample("store-0.2")["dump"])
    await sql("""UPDATE stepstore._session SET labels = '{"user_id": "zsuzsanna"}'""")
    words = await sql.value("SELECT text FROM stepstore.messages WHERE text > '' LIMIT 1")
    word = max(words.lower().split(), key=lambda each: each.isalpha() and len(each))
    await sql("UPDATE stepstore._session SET labels = '{}'")
    await sql("DELETE FROM stepstore._attempt")
    assert len(await indexes_with(sql, word, "zsuzsanna")) == 2
    await Stepstore(sql.url).migrate()
    assert await indexes_with(sql, word, "zsuzsanna") == set()
