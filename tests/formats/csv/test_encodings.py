"""Text in any usual encoding comes out right, or is refused with its line."""

import pytest
from texts import convert, jobs_of, joined, refusal, write

from h5pack.formats import decoding, table

CLEAN = "x,y,city\n1.5,2,Zürich\n-3,4.25,Oslo\n"
COLUMNS = {"x": [1.5, -3], "y": [2, 4.25], "city": ["Zürich", "Oslo"]}
WORDS = [
    ("cp1250", "Łódź Gdańsk Poznań Wrocław Białystok Częstochowa"),
    ("cp1250", "Plzeň Budějovice Havířov Děčín Přerov Třebíč"),
    ("cp1251", "Москва Казань Самара Пермь Тверь"),
    ("koi8-r", "Москва Казань Самара Пермь Тверь"),
    ("cp1253", "Αθήνα Πάτρα Ηράκλειο Λάρισα Βόλος"),
    ("cp1254", "İstanbul Eskişehir Diyarbakır Şanlıurfa Muğla Elazığ Aydın"),
    ("gbk", "北京 上海 广州 深圳 成都 武汉 联通 一"),
    ("big5", "臺北 高雄 臺中 臺南 新竹 基隆 嘉義 花蓮"),
    ("cp932", "東京 大阪 さいたま 札幌 名古屋 つくば サッポロ ソウル"),
    ("cp949", "서울 부산 대구 인천 광주 대전"),
    ("cp1252", "Genève Besançon Orléans Nîmes Béziers Angoulême"),
    ("cp1252", "Forlì Cantù città perché più Niccolò così università caffè"),
    ("cp1252", "Reykjavík Hafnarfjörður Garðabær Þorlákshöfn Sauðárkrókur"),
    ("cp1252", "µg/m³ °C m² €€€ ±2"),
    ("cp1252", "España"),
]


@pytest.mark.parametrize("delimiter", ",|")
@pytest.mark.parametrize(("encoding", "words"), WORDS)
def test_national_code_pages(encoding, words, delimiter):
    cells = words.split() * 3
    content = "town,x\r\n" + "".join(f"{cell},{n}.5\r\n" for n, cell in enumerate(cells))
    assert convert(content.replace(",", delimiter).encode(encoding), warns="--encoding")["town"] == cells


def test_a_shard_with_few_words_has_the_code_page_of_the_first():
    cells = WORDS[0][1].split()
    shards = ["n,s\n" + "".join(f"1,{cell}\n" for cell in each) for each in (cells, ["Łeba"])]
    assert convert(*(shard.encode("cp1250") for shard in shards), warns="1250")["s"] == [*cells, "Łeba"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1251"])
def test_a_bookmark_leads_to_the_next_row_in_any_encoding(encoding, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 30_000)
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 8000)
    cells = ["plain"] * 12_000 + WORDS[2][1].split() * 2000
    (path,) = write(("n,s\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells))).encode(encoding))
    jobs = jobs_of(path, None)
    tables = [job.run() for job in jobs]
    for stop in range(len(jobs) - 1):
        rest = [job.run() for job in jobs_of(path, None, jobs[stop].bookmark)]
        assert joined(tables[: stop + 1] + rest)["s"] == cells


def test_a_guessed_encoding_is_reported():
    assert convert(CLEAN.encode("cp1252"), warns="Windows-1252") == COLUMNS
    assert convert("n,word\n1,表|示\n".encode("shift_jis"), encoding="shift_jis") == {
        "n": [1],
        "word": ["表|示"],
    }


def test_names_that_start_like_a_binary_format_hide_no_encoding():
    assert convert("BMI,s\n1,café\n") == {"BMI": [1], "s": ["café"]}


def test_a_byte_order_mark_wins_over_the_flag():
    assert convert(CLEAN.encode("utf-16"), encoding="cp1252") == COLUMNS
    assert convert(CLEAN.encode("utf-16-be"), encoding="utf-16") == COLUMNS


def test_bytes_that_an_encoding_lacks_are_refused_with_their_line():
    content = CLEAN.encode("utf-16") + b"\x00\xd8" + "1,2,x\n".encode("utf-16-le")
    assert "line 4: this is not valid UTF-16 text" in refusal(content)
    assert "line 3: this is not valid SHIFT_JIS" in refusal(b"n,s\n1,a\n2,\xff\n", encoding="shift_jis")


def test_the_encoding_is_settled_at_the_first_block_that_shows_it(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 4096)
    monkeypatch.setattr(decoding, "_SAMPLE_BYTES", 1000)
    start, many = "n,word\n" + "1,plain\n" * 20_000, b"3,plain\n" * 1000
    latin, utf8 = "2,café\n".encode("cp1252"), "2,café\n".encode()
    assert convert(start.encode() + latin, warns="Windows-1252")["word"][-1] == "café"
    assert "line 21003: this is UTF-8, but" in refusal(start.encode() + latin + many + utf8)
    assert "line 21003: this is not valid UTF-8" in refusal(start.encode() + utf8 + many + latin)
    assert "line 21004: this is UTF-8, but" in refusal(start.encode() + latin + many + latin + utf8 + latin)


@pytest.mark.parametrize(("before", "after"), [(1, 0), (0, 1), (50, 0), (0, 50), (20, 20)])
@pytest.mark.parametrize("bad_lines", [1, 50])
@pytest.mark.parametrize(("word", "bad"), [("café", b"caf\xe9"), ("привет", b"\xd0")])
def test_bad_bytes_among_utf8_are_refused_and_garble_nothing(before, after, bad_lines, word, bad):
    good = f"1,{word}\n".encode()
    content = b"n,word\n" + good * before + (b"2," + bad + b"\n") * bad_lines + good * after
    assert f"line {before + 2}: this is not valid UTF-8" in refusal(content)
