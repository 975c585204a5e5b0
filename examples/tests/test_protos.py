from rig import EXAMPLES


def test_every_proto_names_its_java_class() -> None:
    """`buf lint` requires the other options, which are the same in every file."""
    protos = list((EXAMPLES.parent / "proto").rglob("*.proto"))
    assert protos
    for proto in protos:
        name = proto.stem.title().replace("_", "")
        assert f'option java_outer_classname = "{name}Proto";' in proto.read_text(), proto.name
