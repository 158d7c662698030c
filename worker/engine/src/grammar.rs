//! A model's grammars for the formats of answers.

use std::sync::{Arc, OnceLock};

use warmset_grammar::{Compiler, Grammar, MAX_SCHEMA_BYTES, MAX_SCHEMA_VALUES, Refusal, Schema};

use crate::text::Codec;
use crate::{Format, RequestError};

/// One tokenizer's grammars. It costs nothing until a request has a format.
#[derive(Default)]
pub(crate) struct Grammars(OnceLock<Result<warmset_grammar::Grammars, String>>);

impl Grammars {
    pub(crate) fn check(
        &self,
        format: Format,
        codec: &Codec,
    ) -> Result<Option<Schema>, RequestError> {
        let schema = match format {
            Format::Text => return Ok(None),
            Format::JsonObject => serde_json::json!({"type": "object"}),
            Format::JsonSchema(schema) => schema,
        };
        self.of(codec)?.check(&schema).map(Some).map_err(rejection)
    }

    pub(crate) fn get(&self, schema: &Schema, codec: &Codec) -> Result<Arc<Grammar>, RequestError> {
        self.of(codec)?.get(schema).map_err(rejection)
    }

    /// Whether the grammars in use leave memory for another.
    pub(crate) fn has_room(&self) -> bool {
        let grammars = self.0.get().and_then(|it| it.as_ref().ok());
        grammars.is_none_or(warmset_grammar::Grammars::has_room)
    }

    fn of(&self, codec: &Codec) -> Result<&warmset_grammar::Grammars, RequestError> {
        let grammars = self.0.get_or_init(|| {
            let tokens = (codec.vocabulary())
                .ok_or("this model's tokenizer is neither byte-level nor SentencePiece")?;
            let ends: Vec<_> = (0..tokens.len() as u32)
                .filter(|&it| codec.is_end(it))
                .collect();
            Compiler::new(tokens, &ends).map(warmset_grammar::Grammars::new)
        });
        (grammars.as_ref())
            .map_err(|why| invalid(format!("cannot be enforced, as {why}; remove it")))
    }
}

fn invalid(message: String) -> RequestError {
    RequestError::Invalid {
        param: "response_format",
        message,
    }
}

fn rejection(refusal: Refusal) -> RequestError {
    match refusal {
        Refusal::Unenforceable(cause) => RequestError::Unenforceable(cause),
        Refusal::TooLarge => invalid(format!(
            "may have a schema of at most {MAX_SCHEMA_BYTES} bytes and {MAX_SCHEMA_VALUES} \
                 JSON values; leave out what the answer does not need"
        )),
    }
}
