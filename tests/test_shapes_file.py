import re

import pytest

from streamk.bench.shapes import read_shapes


@pytest.fixture
def read(tmp_path):
    def cases(text, encoding="utf-8"):
        (tmp_path / "shapes.csv").write_bytes(text.encode(encoding))
        found = read_shapes(tmp_path / "shapes.csv").cases.values()
        return [(*shape, setup.a.name, setup.b.name, setup.layout) for shape, setup in found]

    return cases


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n16,4096,512\n",
        "\ufeffM,N,K\r\n16,4096,512\r\n",
        "m,n,k\r16,4096,512",
        "sep=;\nm;n;k\n16;4096,00;512\n",
        "k\tlayer\tm\tn\n512\tup, gate\t16\t4 096\n",
        '"Sizes, m, n, k",,\n,,\n m , "n", k ,,\n\n16.0, "4,096", 512 ,,\n,,\n',
        'note,m,n,k\nAttention,,,\n"two\nlines",16,4.096E+03,512\nTotal,16,4096,512\n',
        "m,n,k,dtype,layout\n# 1,2,3\n16,4096,512\nm,n,k,dtype,layout\n",
        '# sizes are, m, n, k\nm,n,k,dtype\n# Llama, "big" layers\n# note,"big\n16,4096,512\n',
        "layer,m,n,k\ntotal_proj,16,4096,512\nqkv Total,16,4096,512\nTotals,32,8192,1024\n",
        "id;m;n;k;DType;Layout\n#1;16;4.096,0;512;torch.bfloat16;rc\n",
    ],
)
def test_a_saved_file_reads_like_a_clean_one(read, text):
    assert read(text) == [(16, 4096, 512, "bf16", "bf16", "RC")]


def test_each_row_has_its_dtype_and_layout(read):
    text = "m,n,k,layout,dtype,note\n1,2,3,CR,FP16,größe\n4,5,6,,e5m2,\n"
    assert read(text, "cp1252") == [(1, 2, 3, "fp16", "fp16", "CR"), (4, 5, 6, "bf8", "bf8", "RC")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1;2;3", "its cells are not parted by ','"),
        ("1,2", "k is missing"),
        ("#N/A,2,3", "m must be a whole number from 1 to 2,147,352,576, not '#N/A'"),
        ("1,-2,3", "n must be a whole number"),
        ("1,2.5,3", "n must be a whole number"),
        ("1,2,9999999999", "k must be a whole number"),
        ("1,4,096,3", "k must be a whole number"),
        ("1,4.000,3", "n is '4.000', which may be a decimal"),
        ("1,1.31E+05,3", "n is '1.31E+05', which may be rounded"),
        ("1,2,3,int8", "unknown dtype 'int8'"),
        ("1,2,3,,TN", "unknown layout 'TN'"),
        ("1,2,3,,,4", "it has 6 cells, and the header has 5"),
        ('1,2,"3', "the row is not valid CSV"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, row, message):
    with pytest.raises(ValueError, match=re.escape(f"shapes.csv, line 6: {message}")):
        read(f'Title\nm,n,k,dtype,layout\n"7\n",8,9\n\n{row}\n7,8,9\n')


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("", "utf-8", "no header"),
        ("m,n\n1,2\n", "utf-8", "no header"),
        ("m,n,k\n1,2,3\n", "utf-16", "saved as UTF-8"),
        ("m,n,k\n,,\n", "utf-8", "no shapes"),
        ("layer,m,n,k\nup,1,2,3\ndown;4;5;6\n", "utf-8", "line 3: its cells are not parted"),
        ("m,n,k,M\n1,2,3,4\n", "utf-8", "line 1: two columns are named m"),
        ("m;n;k\n1;4,000;3\n", "utf-8", "line 2: n is '4,000', which may be a decimal"),
    ],
)
def test_a_bad_file(read, text, encoding, message):
    with pytest.raises(ValueError, match=message):
        read(text, encoding)
