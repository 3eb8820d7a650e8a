"""Varied schemas, each with a request that suits it."""


def record(required=None, **fields):
    required = list(fields) if required is None else required
    return {"type": "object", "properties": fields, "required": required, "additionalProperties": False}


def text(most=12, **rules):
    return {"type": "string", "maxLength": most, **rules}


def whole(least, most, **rules):
    return {"type": "integer", "minimum": least, "maximum": most, **rules}


def array(items, most=3, **rules):
    return {"type": "array", "items": items, "maxItems": most, **rules}


def formatted(name):
    return {"type": "string", "format": name}


FLAG, NULL = {"type": "boolean"}, {"type": "null"}
POINT = record(x=whole(-9, 9), y=whole(-9, 9))
CAT, DOG = record(kind={"const": "cat"}, lives=whole(1, 9)), record(kind={"const": "dog"}, barks=FLAG)

SCHEMAS = {
    "a person": record(name=text(), age=whole(0, 120)),
    "a person with optional fields": record(["name"], name=text(), city=text(), married=FLAG),
    "only optional fields": record([], a=FLAG, b=NULL, c=whole(0, 9)),
    "an empty object": record(),
    "yes or no": FLAG,
    "nothing": NULL,
    "a word": text(8, minLength=2),
    "exactly five letters": text(5, minLength=5),
    "a die's roll": whole(1, 6),
    "a winter temperature": whole(-40, -3),
    "a year": whole(1900, 2099),
    "a multiple of seven": whole(10, 99, multipleOf=7),
    "a number strictly between": {"type": "integer", "exclusiveMinimum": 10, "exclusiveMaximum": 13},
    "a probability": record(p={"type": "number", "minimum": 0, "maximum": 1}),
    "a latitude": record(degrees={"type": "number", "exclusiveMinimum": -90.5, "exclusiveMaximum": 90.25}),
    "a price in halves": record(price={"type": "number", "minimum": 1, "maximum": 20, "multipleOf": 0.5}),
    "a colour": {"enum": ["red", "green", "blue"]},
    "values that begin alike": {"enum": ["a", "ab", "abc", 1, 12, 123]},
    "values of every type": {"enum": [None, True, 2.5, "x", [1, 2], {"k": "v"}]},
    "a fixed object": {"const": {"status": "ok", "codes": [200, 204]}},
    "a German city": {"enum": ["München", "Köln", "Düsseldorf"]},
    "a Japanese city": record(都市={"enum": ["東京", "大阪", "京都"]}),
    "an emoji": {"enum": ["😀", "👍🏽", "❤️"]},
    "a Russian word": {"type": "string", "pattern": "^[а-я]{3,6}$"},  # noqa: RUF001
    "a Greek key": record(όνομα=text(6)),
    "quotes and slashes": {"enum": ['say "hi"', "C:\\temp", "a/b", "two\nlines"]},
    "keys that need escapes": record(**{'a"b': FLAG, "c\\d": FLAG, "e f": FLAG}),
    "keys named as keywords": record(type=text(4), items=FLAG, properties=whole(0, 9), **{"not": NULL}),
    "a postcode": {"type": "string", "pattern": r"^[A-Z]{2}\d{2} \d[A-Z]{2}$"},
    "a pattern found anywhere": text(6, pattern="ab"),
    "a date": record(day=formatted("date")),
    "a time": formatted("time"),
    "an identifier": formatted("uuid"),
    "an address on a network": formatted("ipv4"),
    "a few numbers": array(whole(0, 99), minItems=2),
    "a few colours": array({"enum": ["red", "green"]}, minItems=1),
    "a matrix": array(array(whole(0, 9), 2, minItems=2), 2, minItems=2),
    "a pair": {"type": "array", "prefixItems": [text(5), whole(0, 9)], "items": False, "minItems": 2},
    "a head and a tail": array(FLAG, prefixItems=[{"const": "flags"}], minItems=1),
    "a list of records": array(record(id=whole(1, 9), done=FLAG), 2),
    "three levels": record(a=record(b=record(c=whole(0, 9)))),
    "an order": record(id=whole(1, 999), items=array(record(name=text(6), count=whole(1, 9)), 2, minItems=1)),
    "a name or nothing": record(name=text(6) | {"type": ["string", "null"]}),
    "a number or a word": {"anyOf": [whole(0, 9), text(4)]},
    "a cat or a dog": {"oneOf": [CAT, DOG]},
    "both halves": {"allOf": [whole(0, 50), whole(40, 99)]},
    "a line": record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}) | {"$defs": {"point": POINT}},
    "a reference with a rule beside it": {"$ref": "#/definitions/n", "maximum": 5, "definitions": {"n": whole(0, 99)}},
    "a linked list": record(value=whole(0, 9), next={"anyOf": [NULL, {"$ref": "#"}]}),
    "a tree": record(["n"], n=whole(0, 9), kids=array({"$ref": "#"}, 2)),
    "nested lists": {"anyOf": [whole(0, 9), array({"$ref": "#"}, 2)]},
    "two types that hold each other": {
        "$ref": "#/$defs/team",
        "$defs": {
            "team": record(lead={"$ref": "#/$defs/person"}),
            "person": record([], team={"$ref": "#/$defs/team"}, id=whole(1, 9)),
        },
    },
    "scores by letter": {
        "type": "object",
        "patternProperties": {"^[a-c]$": whole(0, 9)},
        "additionalProperties": False,
        "maxProperties": 2,
    },
    "a tool call": record(name={"const": "get_weather"}, arguments=record(city=text(), unit={"enum": ["C", "F"]})),
    "an old draft": record(n={"const": 3}) | {"$schema": "http://json-schema.org/draft-07/schema#", "title": "Three"},
}
