//! The `response_format` of a request.

use serde_json::Value;
use warmset_core::ResponseFormat;
use warmset_inference::Format;

use super::fields::Fields;
use super::rejection::{Rejection, Result};
use super::unsupported;

const NAME: &str = "response_format";
/// The fields in which APIs wrap a schema. One inside the schema means that it was wrapped twice.
const WRAPPERS: [&str; 6] = [
    "schema",
    "json_schema",
    "response_format",
    "function",
    "parameters",
    "input_schema",
];

/// A line's own format wins over the job's, even if it asks for free text.
pub fn take(body: &mut Fields, job: Option<&ResponseFormat>) -> Result<Format> {
    body.take(NAME).map_or_else(|| of_job(job), parse)
}

fn of_job(format: Option<&ResponseFormat>) -> Result<Format> {
    format.map_or(Ok(Format::Text), |format| parse(format.to_request()))
}

fn parse(format: Value) -> Result<Format> {
    let mut fields = Fields::of(NAME.to_owned(), format)?;
    let format = match fields.require("type")?.as_str() {
        Some("text") => Format::Text,
        Some("json_object") => Format::JsonObject,
        Some("json_schema") => {
            let wrapper = fields.require("json_schema")?;
            Format::JsonSchema(schema(Fields::of(fields.path("json_schema"), wrapper)?)?)
        }
        _ => {
            let types = "\"text\", \"json_object\" or \"json_schema\"";
            return Err(fields.invalid("type", types));
        }
    };
    unsupported::refuse_rest(&fields, |_| unsupported::Inert::Never)?;
    Ok(format)
}

fn schema(mut wrapper: Fields) -> Result<Value> {
    let schema = wrapper.require("schema")?;
    if !schema.is_object() {
        return Err(wrapper.invalid("schema", "an object that is a JSON Schema"));
    }
    if let Some(name) = WRAPPERS.into_iter().find(|&name| schema[name].is_object()) {
        let path = format!("{}.{name}", wrapper.path("schema"));
        let complaint = format!(
            "is not a JSON Schema keyword, so it would have no effect; put the schema itself at '{}'",
            wrapper.path("schema")
        );
        return Err(Rejection::param("invalid_value", path, &complaint));
    }
    unsupported::refuse_rest(&wrapper, unsupported::beside_schema)?;
    Ok(schema)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn format(body: Value, job: Option<&ResponseFormat>) -> Result<Format> {
        take(&mut Fields::of("body".into(), body).unwrap(), job)
    }

    #[test]
    fn a_lines_format_wins_over_the_jobs() {
        let job = serde_json::from_value(json!({"type": "json_object"})).unwrap();
        let schema = json!({"type": "null", "const": null});
        let wrapper = json!({"name": "n", "description": "d", "strict": false, "schema": schema});
        for (line, expected) in [
            (json!(null), Format::JsonObject),
            (json!({"type": "text", "json_schema": null}), Format::Text),
            (
                json!({"type": "json_schema", "json_schema": wrapper}),
                Format::JsonSchema(schema),
            ),
        ] {
            let body = json!({NAME: line});
            assert_eq!(format(body, Some(&job)).unwrap(), expected);
        }
    }

    #[test]
    fn a_misplaced_schema_is_refused_and_never_ignored() {
        let wrapped = |wrapper| json!({"type": "json_schema", "json_schema": wrapper});
        for (given, path) in [
            (json!("json"), ""),
            (json!({"type": "json"}), ".type"),
            (json!({"type": "json_object", "schema": {}}), ".schema"),
            (json!({"type": "json_schema", "schema": {}}), ".json_schema"),
            (wrapped(json!({"type": "object"})), ".json_schema.schema"),
            (wrapped(json!({"schema": "{}"})), ".json_schema.schema"),
            (
                wrapped(json!({"schema": {"name": "n", "schema": {}}})),
                ".json_schema.schema.schema",
            ),
            (
                wrapped(json!({"schema": wrapped(json!({"schema": {}}))})),
                ".json_schema.schema.json_schema",
            ),
            (
                wrapped(json!({"schema": {}, "required": ["a"]})),
                ".json_schema.required",
            ),
        ] {
            let Err(Rejection::Body { param, .. }) = format(json!({NAME: given}), None) else {
                panic!("{given} was accepted");
            };
            assert_eq!(param, Some(format!("{NAME}{path}")));
        }
    }
}
