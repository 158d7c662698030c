//! Schemas that are within the limits on size, and costly to compile or to follow.

use serde_json::{Value, json};

use super::case::{Case, chat};

pub(super) fn cases() -> Vec<Case> {
    let schemas = combinations().into_iter().chain(sizes()).chain(patterns());
    let mut cases: Vec<_> = schemas
        .map(|(name, it)| (name, vec![obeying(&it)]))
        .collect();
    cases.extend(long_answers());
    cases.extend(batches());
    cases
}

fn obeying(schema: &Value) -> Value {
    let mut body = chat("Answer in JSON.");
    let wrapper = json!({"name": "answer", "schema": schema});
    body["response_format"] = json!({"type": "json_schema", "json_schema": wrapper});
    body
}

fn list(count: usize, item: impl Fn(usize) -> Value) -> Value {
    (0..count).map(item).collect()
}

/// With the keys `p0`, `p1` and so on.
fn map(count: usize, value: impl Fn(usize) -> Value) -> Value {
    (0..count).map(|n| (format!("p{n}"), value(n))).collect()
}

fn closed(properties: &Value) -> Value {
    json!({"type": "object", "properties": properties, "additionalProperties": false})
}

fn required(count: usize, value: impl Fn(usize) -> Value) -> Value {
    let mut object = closed(&map(count, value));
    object["required"] = list(count, |n| format!("p{n}").into());
    object
}

fn matching(pattern: &str) -> Value {
    json!({"type": "string", "pattern": pattern})
}

/// Definitions that each use the next one, as `link` has it.
fn chain(links: usize, link: impl Fn(Value) -> Value) -> Value {
    let mut definitions = map(links, |n| {
        link(json!({"$ref": format!("#/$defs/p{}", n + 1)}))
    });
    definitions[format!("p{links}")] = json!({"type": ["string", "null"]});
    json!({"$ref": "#/$defs/p0", "$defs": definitions})
}

fn combinations() -> Vec<(&'static str, Value)> {
    let lengths = |count| json!({"anyOf": list(count, |n| json!({"minLength": n}))});
    let tagged =
        |n| json!({"properties": {"tag": {"const": n}}, "required": ["tag"], "type": "object"});
    let numbers = json!({"enum": list(9000, Value::from)});
    vec![
        (
            "a long const and two anyOfs",
            json!({"allOf": [{"const": "a".repeat(1_000_000)}, lengths(100), lengths(100)]}),
        ),
        (
            "2^1000 alternatives",
            json!({"allOf": list(1000, |_| lengths(2))}),
        ),
        ("two enums of 9,000", json!({"allOf": [numbers, numbers]})),
        (
            "a oneOf of 2,500 objects",
            json!({"oneOf": list(2500, tagged)}),
        ),
        (
            "a oneOf of 900 objects",
            json!({"oneOf": list(900, tagged)}),
        ),
        (
            "references that double in anyOf",
            chain(60, |next| json!({"anyOf": [next, next]})),
        ),
        (
            "references that double in allOf",
            chain(60, |next| json!({"allOf": [next, next]})),
        ),
        (
            "references that double in objects",
            chain(60, |next| required(2, |_| next.clone())),
        ),
        ("a chain of 9,990 references", chain(9990, |next| next)),
        (
            "arrays nested 4,900 deep",
            chain(4900, |next| json!({"type": "array", "items": next})),
        ),
    ]
}

fn sizes() -> Vec<(&'static str, Value)> {
    let string = |_| json!({"type": "string"});
    let range =
        |n: usize| json!({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": n + 1});
    let mut counted = closed(&map(500, string));
    counted["minProperties"] = 1.into();
    vec![
        ("a const of 1 MB", json!({"const": "a".repeat(1_000_000)})),
        (
            "a const of 500,000 quotes",
            json!({"const": "\"".repeat(500_000)}),
        ),
        (
            "a const of 19,000 items",
            json!({"const": list(19_000, Value::from)}),
        ),
        (
            "an enum of 19,000 strings",
            json!({"enum": list(19_000, |n| format!("{:040}", n * 7919).into())}),
        ),
        ("5,000 required properties", required(5000, string)),
        ("6,600 required properties", required(6600, string)),
        ("6,000 optional properties", closed(&map(6000, string))),
        ("500 optional properties, counted", counted),
        (
            "a choice of 12 objects of 500 optional properties",
            json!({"anyOf": list(12, |_| closed(&map(500, string)))}),
        ),
        ("3,000 ranges", required(3000, range)),
        ("500 ranges", required(500, range)),
        (
            "large counts",
            required(
                75,
                |n| json!({"type": "array", "minItems": 999_000 + n, "maxItems": 999_999_999}),
            ),
        ),
        (
            "3,000 lengths",
            required(
                3000,
                |n| json!({"type": "string", "minLength": n, "maxLength": 999_999}),
            ),
        ),
        (
            "large multiples",
            required(
                500,
                |n| json!({"type": "integer", "minimum": 1, "multipleOf": 99_999_001 + n}),
            ),
        ),
    ]
}

fn patterns() -> Vec<(&'static str, Value)> {
    let keyed = |count: usize, pattern: &dyn Fn(usize) -> String| {
        let patterns: Value = (0..count).map(|n| (pattern(n), true)).collect();
        json!({"type": "object", "patternProperties": patterns})
    };
    let mut long_name = keyed(1, &|_| "((a{1,99}b?){1,99}c?){1,99}d".into());
    long_name["properties"] = json!({"a".repeat(500_000): true});
    let far = |n: usize| format!("[ab]*a[ab]{{{}}}$", 20 + n);
    let bounded =
        |n| json!({"type": "string", "pattern": far(n % 8), "minLength": 30, "maxLength": 40 + n});
    vec![
        (
            "2,000 patternProperties",
            keyed(2000, &|n| format!("^k{n}_")),
        ),
        (
            "50 patternProperties",
            keyed(50, &|n| format!("^[a-z]{{1,40}}_{n}$")),
        ),
        ("a long name and a nested pattern", long_name),
        (
            "nested repetitions",
            matching("^(((a{1,999}){1,999}){1,999}){999}$"),
        ),
        ("990 optional characters", matching(&"[ab]?".repeat(990))),
        ("a pattern of 1 MB", matching(&"a?".repeat(500_000))),
        (
            "long patterns of short classes",
            required(15, |n| matching(&r"\S\w".repeat(2000 + n))),
        ),
        ("Unicode classes", matching(&r"[\p{L}\p{N}]".repeat(400))),
        (
            "wide classes in any case",
            matching(&format!("(?i){}", r"[ -\x{10FFFF}]".repeat(12))),
        ),
        (
            "four patterns together",
            json!({"allOf": list(4, |n| matching(&far(n)))}),
        ),
        (
            "2,000 patterns",
            required(2000, |n| matching(&format!(r"^\S+ .{{{n}}}$"))),
        ),
        ("1,000 patterns with lengths", required(1000, bounded)),
        (
            "1,000 dates with lengths",
            required(
                1000,
                |n| json!({"type": "string", "format": "date-time", "maxLength": 30 + n}),
            ),
        ),
    ]
}

/// Schemas that compile at once, and whose parsers grow with the answer.
fn long_answers() -> Vec<Case> {
    let long = |schema: Value| {
        let mut body = obeying(&schema);
        (body["n"], body["max_tokens"]) = (128.into(), 200.into());
        vec![body]
    };
    let array = |n: usize| json!({"type": "array", "items": {"const": 1}, "minItems": 1000 + n});
    let states = matching("^[a-p]*[a-h][a-p]{300}z$");
    let wide = |n: usize| json!({"const": [format!("{n}")]});
    vec![
        ("128 choices with ever new states", long(states)),
        (
            "128 choices of 100 readings",
            long(json!({"anyOf": list(100, array)})),
        ),
        (
            "128 choices among 1,500 arrays",
            long(json!({"type": "array", "items": {"anyOf": list(1500, wide)}, "minItems": 999})),
        ),
        (
            "128 choices that run out of keys",
            long(json!({
                "type": "object",
                "patternProperties": {"^[a-d]{2}$": {"const": 1}},
                "additionalProperties": false,
                "minProperties": 16,
            })),
        ),
    ]
}

fn batches() -> Vec<Case> {
    let lines =
        |count, schema: &dyn Fn(usize) -> Value| (0..count).map(|n| obeying(&schema(n))).collect();
    // A short text that multiplies out to 625 objects.
    let product = |line: usize| {
        let choice = |name: &str| {
            let with = |n| json!({"properties": {name: {"const": format!("{line}-{n}")}}});
            json!({"anyOf": list(25, with)})
        };
        json!({"type": "array", "prefixItems": [{"const": "the first item of two"}, {"type": "object", "allOf": [choice("a"), choice("b")]}]})
    };
    vec![
        ("100 schemas that multiply out", lines(100, &product)),
        (
            "100 schemas of 1 MB",
            lines(
                100,
                &|line| json!({"const": format!("{line:03}").repeat(330_000)}),
            ),
        ),
        (
            "2,000 small schemas",
            lines(2000, &|line| {
                required(3, |n| json!({"type": "string", "maxLength": line + n}))
            }),
        ),
    ]
}
