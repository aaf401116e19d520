"""XMLBIF, NET and XDSL: files that pyAgrum writes, other dialects, and what is refused."""

import gzip

import numpy as np
import pytest

import factorgraph as fg

NET = """net { node_size = (80 40); }
% node ghost { states = ("no"); }
node valve { label = "a node { 50% // shut"; states = ("half open" "shut, hard" "a\\"b"); }
discrete node\tflow{ position = (1 2); states = ("no" "yes"); }
potential (flow | valve) { data = ((0.1 0.9) % valve = 1 2
   (1 0) (5e-1 .5)); }
potential ( valve | ) { data = ( 0.2 0.3 0.5 ); }
"""
XDSL = """<?xml version="1.0" encoding="ISO-8859-1"?><smile version="1.0" id="n"><nodes>
<cpt id="a"><state id="x"/><state id="y"/><probabilities> 0.2
  0.8 </probabilities></cpt>
<cpt id="b"><state id="x"/><state id="y"/><probabilities>0.3 0.7</probabilities></cpt>
<deterministic id="c"><state id="no"/><state id="yes"/><parents>a b</parents>
<resultingstates>no yes no no</resultingstates></deterministic></nodes></smile>"""
XML = """<?xml version="1.0"?><!DOCTYPE BIF [<!ELEMENT BIF (NETWORK)*>]><BIF VERSION="0.3"><NETWORK>
<VARIABLE TYPE="nature"><NAME> a </NAME><OUTCOME>x</OUTCOME><OUTCOME>y</OUTCOME>
<PROPERTY>no equals sign</PROPERTY></VARIABLE>
<DEFINITION><FOR>a</FOR><TABLE>0.25 0.75</TABLE></DEFINITION></NETWORK></BIF>"""


def read(folder, name, text):
    (folder / name).write_bytes(gzip.compress(text.encode()) if ".gz" in name else text.encode())
    return fg.read(folder / name)


@pytest.mark.parametrize("ending", ["bifxml", "net", "xdsl"])
def test_a_file_from_pyagrum_has_its_marginals(tmp_path, ending):
    gum = pytest.importorskip("pyagrum")
    gum.initRandom(1)
    peer = gum.fastBN("e[4];a{lo|mid|hi}->c{x|y}<-b[2];c->d{p|q|r}<-a;e->c;d->f<-e;b->f")
    gum.saveBN(peer, str(path := tmp_path / f"net.{ending}"))
    post, engine = fg.infer(fg.read(path), {"d": "q"}), gum.LazyPropagation(peer)
    engine.setEvidence({"d": "q"})
    for name in "abcef":
        assert np.allclose(post[name].probs, engine.posterior(name).toarray(), atol=1e-5)
        assert list(post[name].probs[name]) == list(peer.variable(name).labels())


def test_comments_quotes_white_space_and_deterministic_nodes_are_read(tmp_path):
    net = read(tmp_path, "a.net.gz", NET)
    assert net["valve"].labels == ("half open", "shut, hard", 'a"b')
    assert np.isclose(fg.infer(net)["flow"].probs[1], 0.2 * 0.9 + 0.25)
    assert np.isclose(fg.infer(read(tmp_path, "a.xdsl", XDSL))["c"].probs[1], 0.2 * 0.7)
    assert np.allclose(fg.infer(read(tmp_path, "a.xml", XML))["a"].probs, [0.25, 0.75])


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("a.net", "discrete node", "continuous node", "continuous"),
        ("a.net", "data = ( 0.2 0.3 0.5 );", "", "no data"),
        ("a.net", "(1 0) ", "", "not sound NET"),
        ("a.net", "flow | valve", "flow | pump", "'pump' is missing"),
        ("a.xdsl", "deterministic", "noisymax", "'c' is a noisymax"),
        ("a.xdsl", "no yes no no", "no yes", "4 entries, not 8"),
        ("a.xdsl", "0.3 0.7", "0.3 0.9", "sum to"),
        ("a.xdsl", 'id="b"', 'id="a"', "twice"),
        ("a.xml", "<!ELEMENT BIF (NETWORK)*>", '<!ENTITY e SYSTEM "other.txt">', "entities"),
        ("a.xml", "nature", "decision", "decision"),
        ("a.xml", "0.25", "1/4", "not sound XMLBIF"),
        ("a.xml", "</BIF>", "", "not sound XML"),
        ("a.xml", "DEFINITION", "OTHER", "no distributions"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, old, new, cause):
    text = {"a.net": NET, "a.xdsl": XDSL, "a.xml": XML}[name]
    with pytest.raises(fg.FileError, match=f"{name}.*{cause}"):
        read(tmp_path, name, text.replace(old, new))
