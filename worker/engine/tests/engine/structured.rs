//! Answers with a format. The seeded model knows no JSON, so only the masks can make any.

use std::fs;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use warmset_engine::{Completion, Engine, FinishReason, Format, Request, RequestError};
use warmset_test_models::{SeededLlama, Shape};

use crate::{answer, folder_of, load, request};

/// What [`parcel`] allows.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Parcel {
    code: String,
    note: Option<String>,
    stops: Vec<u8>,
}

fn parcel() -> Value {
    json!({
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-C]{2}-é$"},
            "note": {"type": ["string", "null"], "maxLength": 3},
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2},
        },
        "required": ["code", "stops"],
        "additionalProperties": false,
        "$defs": {"stop": {"type": "integer", "minimum": 7, "maximum": 42}},
    })
}

#[track_caller]
fn assert_is_parcel(answer: &Completion) {
    let text = &answer.text;
    assert_eq!(answer.finish_reason, FinishReason::Stop, "{text}");
    let parcel: Parcel = serde_json::from_str(text).expect(text);
    let letters = parcel.code.strip_suffix("-é").expect(text);
    assert!(letters.len() == 2 && letters.chars().all(|c| "ABC".contains(c)));
    assert!(parcel.note.is_none_or(|note| note.chars().count() <= 3));
    assert!((1..=2).contains(&parcel.stops.len()), "{text}");
    assert!(parcel.stops.iter().all(|stop| (7..=42).contains(stop)));
}

fn sampled(schema: Value, seed: u64) -> Request {
    Request {
        format: Format::JsonSchema(schema),
        temperature: 2.0,
        seed: Some(seed),
        ..request("JSON:", 500)
    }
}

fn tiny() -> Engine {
    load(&folder_of(&SeededLlama::tiny())).unwrap()
}

#[test]
fn every_sampled_answer_obeys_its_schema_whatever_its_logits_processors() {
    let mut engine = tiny();
    for seed in 0..4 {
        let mut request = sampled(parcel(), seed);
        request.choices = 50;
        match seed {
            0 => request.ignore_eos = true,
            1 => request.top_p = 0.8,
            2 => request.logits_processors.top_k = 3,
            // The end token, and a letter that the schema has almost no place for.
            _ => request.logits_processors.logit_bias = [(257, 100.0), (b'z'.into(), 100.0)].into(),
        }
        // It would indent every part as far as it may.
        request
            .logits_processors
            .logit_bias
            .insert(b'\n'.into(), -100.0);
        let answers = answer(&mut engine, request);
        answers.choices().for_each(assert_is_parcel);
        assert!(answers.further.iter().any(|one| one.text != answers.text));
    }
}

#[test]
fn an_answer_is_the_same_beside_others_and_with_log_probabilities() {
    let mut engine = tiny();
    let requests = [
        sampled(json!({"enum": ["yes", "no"]}), 1),
        request("Free", 9),
        sampled(parcel(), 2),
        Request {
            top_logprobs: Some(1),
            score_from: Some(0),
            ..sampled(parcel(), 2)
        },
        sampled(parcel(), 3),
    ];
    let alone = requests.clone().map(|one| answer(&mut engine, one).text);
    assert_eq!(alone[2], alone[3]);

    for (id, request) in (0..).zip(requests) {
        engine.submit(id, request).unwrap();
    }
    let mut together = Vec::new();
    while !engine.is_idle() {
        together.extend(engine.step().unwrap());
        // Every sequence is computed again, and must keep its place in its schema.
        if together.len() == 1 {
            engine.rest();
        }
    }
    together.sort_by_key(|answer| answer.id);
    assert!(together.iter().map(|answer| &answer.text).eq(&alone));
    let logprobs = together[3].logprobs.iter();
    let mut gaps = logprobs.map(|step| step.top[0].logprob - step.chosen.logprob);
    assert!(gaps.next() > Some(0.0), "it would have begun so unmasked");
}

#[test]
fn an_answer_ends_with_its_json_or_says_that_it_is_cut_short() {
    let mut engine = tiny();
    let mut end = |schema: Value, max_tokens| {
        let mut request = sampled(schema, 1);
        request.max_tokens = Some(max_tokens);
        request.logits_processors.logit_bias = [(257, 100.0), (b'}'.into(), 100.0)].into();
        let answer = answer(&mut engine, request);
        (answer.text, answer.tokens.len(), answer.finish_reason)
    };
    let (stop, length) = (FinishReason::Stop, FinishReason::Length);
    assert_eq!(end(json!({"type": "object"}), 2), ("{}".into(), 2, stop));
    assert_eq!(end(json!({"const": "abc"}), 3), ("\"ab".into(), 3, length));
    // Only the end token tells a 1 from the start of a 12.
    assert_eq!(end(json!({"enum": [1, 12]}), 9), ("1".into(), 2, stop));
}

#[test]
fn a_pydantic_union_always_has_its_tag() {
    let pet = |name: &str| {
        let kind = json!({"const": name, "default": name, "title": "Kind", "type": "string"});
        json!({"additionalProperties": false, "properties": {"kind": kind}, "type": "object"})
    };
    let schema = json!({
        "$defs": {"Cat": pet("cat"), "Dog": pet("dog")},
        "discriminator": {"propertyName": "kind"},
        "oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}],
    });
    let mut request = sampled(schema, 1);
    request.choices = 10;
    request.logits_processors.logit_bias = [(b'}'.into(), 100.0)].into();
    let answers = answer(&mut tiny(), request);
    for choice in answers.choices() {
        let pet: Value = serde_json::from_str(&choice.text).unwrap();
        assert!(pet["kind"] == "cat" || pet["kind"] == "dog", "{pet}");
    }
}

#[test]
fn a_model_that_prefers_white_space_still_comes_to_an_end() {
    let mut request = sampled(json!({"const": [1]}), 1);
    request.logits_processors.logit_bias = [(b'\n'.into(), 100.0), (b' '.into(), 50.0)].into();
    let gap = format!("\n{:32}", "");
    assert_eq!(answer(&mut tiny(), request).text, format!("[{gap}1{gap}]"));
}

#[test]
fn a_sentencepiece_vocabulary_with_unused_rows_gives_json_too() {
    let folder = folder_of(&SeededLlama::new(Shape {
        vocab: 320,
        ..Shape::TINY
    }));
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    let bytes = (0..=u8::MAX).map(|byte| format!("<0x{byte:02X}>"));
    let pieces = "<|start|> <|end|> ▁ ▁\" ▁{ {\" \": \",▁ é -é\" code ▁[ ]} 1".split(' ');
    let names = bytes.chain(pieces.map(String::from));
    let vocab: Map<_, _> = names.zip((0..).map(Value::from)).collect();
    tokenizer["pre_tokenizer"] = Value::Null;
    tokenizer["model"] =
        json!({"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true});
    tokenizer["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    fs::write(path, tokenizer.to_string()).unwrap();

    let mut request = sampled(parcel(), 1);
    request.choices = 30;
    let answers = answer(&mut load(&folder).unwrap(), request);
    answers.choices().for_each(assert_is_parcel);
    let mut tokens = answers.choices().flat_map(|answer| &answer.tokens);
    assert!(tokens.any(|&token| token > 257), "no piece was drawn");
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_with_its_cause() {
    let intake = tiny().intake();
    let lenient = json!({"x-guidance": {"lenient": true}, "not": {"type": "null"}});
    let overlapping = json!({"oneOf": [{"type": "integer"}, {"minimum": 1}]});
    for (schema, cause) in [
        (json!({"uniqueItems": true}), "uniqueItems"),
        (lenient, "not"),
        (overlapping, "anyOf"),
        (json!({"type": "strnig"}), "strnig"),
        (json!({"type": "string", "format": "isbn"}), "isbn"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (json!({"$ref": "other.json"}), "other.json"),
        (json!({"$ref": "#"}), "no answer"),
        (
            json!({"type": "integer", "minimum": 2, "maximum": 1}),
            "minimum",
        ),
        (json!({"properties": ["é".repeat(99)]}), "properties"),
        (json!(false), "no answer"),
    ] {
        let refusal = intake.prepare(sampled(schema.clone(), 1)).err();
        let is_told =
            matches!(&refusal, Some(RequestError::Unenforceable(why)) if why.contains(cause));
        assert!(is_told, "{schema}: {refusal:?}");
    }
}

#[test]
fn a_schema_that_proves_too_complex_on_the_way_fails_only_its_own_request() {
    let mut engine = tiny();
    let branch = |n: u32| json!({"const": {n.to_string(): 0}});
    let branches: Vec<_> = (0..2500).map(branch).collect();
    let items = json!([{"const": "first"}, {"anyOf": branches}]);
    let schema = json!({"type": "array", "prefixItems": items, "minItems": 2});
    for (id, (schema, top_logprobs)) in (0..).zip([
        (&schema, None),
        (&schema, Some(0)),
        (
            &json!({"const": "a longer answer than the others come to"}),
            None,
        ),
    ]) {
        let mut request = sampled(schema.clone(), 1);
        request.top_logprobs = top_logprobs;
        engine.submit(id, request).unwrap();
    }
    let mut has_failed = [None; 3];
    while !engine.is_idle() {
        for request in engine.step_freeing(&mut || false).unwrap() {
            has_failed[usize::try_from(request.id()).unwrap()] = Some(request.error().is_some());
        }
    }
    assert_eq!(has_failed, [true, true, false].map(Some));
}

#[test]
fn a_schema_may_be_as_deep_as_its_size_allows_and_no_larger() {
    let intake = tiny().intake();
    let chain = |links: usize| {
        let link = |n: usize| (n.to_string(), json!({"$ref": format!("#/$defs/{}", n + 1)}));
        let mut definitions: Map<_, _> = (0..links).map(link).collect();
        definitions.insert(links.to_string(), json!({"type": "null"}));
        let schema = json!({"$ref": "#/$defs/0", "$defs": definitions});
        intake.prepare(sampled(schema, 1)).err()
    };
    assert_eq!(chain(9_997), None);
    let refusal = chain(9_998).unwrap().to_string();
    assert!(refusal.contains("20000 JSON values"), "{refusal}");
}
