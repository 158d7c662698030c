//! `/v1/embeddings`: its body, and the vectors of its reply.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Serialize;
use serde_json::{Map, Value};
use warmset_inference::{EmbeddingRequest, Prompt, Truncate};

use super::fields::{Fields, integer};
use super::rejection::Result;
use super::unsupported;

/// The model sets the real limit.
const MAX_DIMENSIONS: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Float,
    /// Of the numbers as little-endian `f32`.
    Base64,
}

pub fn parse(body: Map<String, Value>) -> Result<(EmbeddingRequest, Encoding)> {
    let mut body = Fields::new(String::new(), body);
    let request = EmbeddingRequest {
        inputs: inputs(body.require("input")?).ok_or_else(|| {
            let forms = "a string, a list of token ids, or a list of strings or of such lists";
            body.invalid("input", forms)
        })?,
        dimensions: body.count("dimensions", 1..=MAX_DIMENSIONS)?,
        truncate: truncation(&mut body)?,
    };
    let names = "\"float\" or \"base64\"";
    let encoding = body.take_as("encoding_format", names, |name| match name.as_str()? {
        "float" => Some(Encoding::Float),
        "base64" => Some(Encoding::Base64),
        _ => None,
    })?;
    unsupported::refuse_rest(&body, unsupported::in_embedding)?;
    Ok((request, encoding.unwrap_or_default()))
}

fn inputs(input: Value) -> Option<Vec<Prompt>> {
    let one = |value| match value {
        Value::String(text) => Some(Prompt::Text(text)),
        tokens => serde_json::from_value(tokens).ok().map(Prompt::Tokens),
    };
    match input {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
            items.into_iter().map(one).collect()
        }
        single => Some(vec![one(single)?]),
    }
}

/// OpenAI has no way to ask for it. The first is text-embeddings-inference's, and the second vLLM's.
fn truncation(body: &mut Fields) -> Result<Truncate> {
    let to_fit = body.flag("truncate")?.then_some(Truncate::ToFit);
    let expected = "a whole number above 0, or else -1 for the model's length";
    let to_length = body.take_as("truncate_prompt_tokens", expected, |value| {
        match integer(&value)? {
            -1 => Some(Truncate::ToFit),
            0 => None,
            tokens => tokens.try_into().ok().map(Truncate::To),
        }
    })?;
    Ok(to_length.or(to_fit).unwrap_or(Truncate::No))
}

/// The vectors are nearly all of a line, so they are borrowed and never become a JSON tree.
#[derive(Serialize)]
pub struct Item<'a> {
    object: &'static str,
    index: usize,
    embedding: Vector<'a>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector<'a> {
    Floats(&'a [f32]),
    Base64(String),
}

pub fn items(vectors: &[Vec<f32>], encoding: Encoding) -> Vec<Item<'_>> {
    let bytes = |all: &[f32]| -> Vec<u8> { all.iter().flat_map(|n| n.to_le_bytes()).collect() };
    let items = vectors.iter().enumerate().map(|(index, vector)| Item {
        object: "embedding",
        index,
        embedding: match encoding {
            Encoding::Float => Vector::Floats(vector),
            Encoding::Base64 => Vector::Base64(BASE64_STANDARD.encode(bytes(vector))),
        },
    });
    items.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Rejection;

    fn request(body: &Value) -> Result<EmbeddingRequest> {
        let mut body = body.as_object().unwrap().clone();
        body.entry("input").or_insert(json!("a"));
        parse(body).map(|(request, _)| request)
    }

    #[test]
    fn an_input_is_one_text_or_several() {
        let text = |text: &str| Prompt::Text(text.into());
        for (input, expected) in [
            (json!("a"), vec![text("a")]),
            (json!(["a", "b"]), vec![text("a"), text("b")]),
            (json!([7, 8]), vec![Prompt::Tokens(vec![7, 8])]),
            (json!([[7], "b"]), vec![Prompt::Tokens(vec![7]), text("b")]),
        ] {
            assert_eq!(request(&json!({"input": input})).unwrap().inputs, expected);
        }
    }

    #[test]
    fn truncation_is_asked_for_in_either_spelling() {
        for (body, expected) in [
            (json!({"truncate": false, "user": "u"}), Truncate::No),
            (json!({"truncate": true}), Truncate::ToFit),
            (json!({"truncate_prompt_tokens": -1}), Truncate::ToFit),
            (json!({"truncate_prompt_tokens": 9.0}), Truncate::To(9)),
        ] {
            assert_eq!(request(&body).unwrap().truncate, expected);
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_by_name() {
        for body in [
            json!({"input": null}),
            json!({"input": 7}),
            json!({"input": ["a", null]}),
            json!({"input": [7, -1]}),
            json!({"dimensions": 0}),
            json!({"encoding_format": "int8"}),
            json!({"truncate": "END"}),
            json!({"truncate_prompt_tokens": 0}),
            json!({"temperature": 0}),
        ] {
            let Err(Rejection::Body { param, .. }) = request(&body) else {
                panic!("{body} was accepted");
            };
            assert_eq!(param.as_ref(), body.as_object().unwrap().keys().next());
        }
    }
}
