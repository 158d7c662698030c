//! Log-probabilities, which each endpoint gives in a shape of its own.
//!
//! They can be nearly all of a line, so they borrow from the answer and never become a JSON tree.

use std::borrow::Cow;

use serde::{Serialize, Serializer};
use warmset_inference::{Candidate, Completion, Request, TokenLogprobs};

use super::Rejection;

/// The most in one request's answers together. So many make a line of about 70 MB.
pub const MAX_LOGPROBS: usize = 1_000_000;
/// JSON has no infinity, so this stands for a token that is all but impossible, as at OpenAI.
const LOWEST_LOGPROB: f32 = -9999.0;

/// The longest that each answer can be within [`MAX_LOGPROBS`], if the request asks for any.
pub fn affordable_tokens(request: &Request) -> Option<usize> {
    Some(MAX_LOGPROBS / (request.choices * (request.top_logprobs? + 1)))
}

pub fn too_many_echoed(affordable_tokens: usize) -> Rejection {
    let complaint = format!(
        "allows a prompt and an answer of {affordable_tokens} tokens together with this 'n' and these \
         log-probabilities, since a request may ask for {MAX_LOGPROBS} of them; lower 'n' or \
         'logprobs', or split the text"
    );
    Rejection::param("invalid_value", "echo".into(), &complaint)
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Chat {
        content: Vec<Step<'a>>,
        refusal: (),
    },
    /// An echoed prompt's first token follows nothing, and has nulls.
    Completions {
        tokens: Vec<Cow<'a, str>>,
        token_logprobs: Vec<Option<f32>>,
        top_logprobs: Vec<Option<ByText<'a>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct Step<'a> {
    #[serde(flatten)]
    chosen: Token<'a>,
    #[serde(serialize_with = "as_tokens")]
    top_logprobs: &'a [Candidate],
}

#[derive(Serialize)]
struct Token<'a> {
    #[serde(rename = "token")]
    text: Cow<'a, str>,
    logprob: f32,
    bytes: &'a [u8],
}

pub struct ByText<'a>(&'a TokenLogprobs);

pub fn chat(steps: &[TokenLogprobs]) -> Logprobs<'_> {
    let content = steps.iter().map(|step| Step {
        chosen: describe(&step.chosen),
        top_logprobs: &step.top,
    });
    Logprobs::Chat {
        content: content.collect(),
        refusal: (),
    }
}

/// Those of the prompt that `first` echoes, if it does, and then those of `choice`.
pub fn completions<'a>(first: &'a Completion, choice: &'a Completion) -> Logprobs<'a> {
    let echo = first.echo.as_deref();
    let steps = || first.prompt_logprobs.iter().chain(&choice.logprobs);
    let rows = || echo.map(|_| None).into_iter().chain(steps().map(Some));
    let first_token = echo.map(|echo| name(&echo.first_token));
    let texts = steps().map(|step| name(&step.chosen.bytes));

    let answer_start = echo.map_or(0, |echo| echo.text.chars().count());
    let answer_offsets = choice.offsets.iter().map(|offset| answer_start + offset);
    let prompt_offsets = echo.into_iter().flat_map(|echo| &echo.offsets).copied();
    Logprobs::Completions {
        tokens: first_token.into_iter().chain(texts).collect(),
        token_logprobs: rows().map(|row| Some(logprob(&row?.chosen))).collect(),
        top_logprobs: rows().map(|row| row.map(ByText)).collect(),
        text_offset: prompt_offsets.chain(answer_offsets).collect(),
    }
}

impl Serialize for ByText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut named = Vec::<(Cow<str>, f32)>::new();
        for token in self.0.top.iter().chain([&self.0.chosen]) {
            // The chosen token is usually among the likeliest.
            let name = name(&token.bytes);
            if named.iter().all(|(other, _)| *other != name) {
                named.push((name, logprob(token)));
            }
        }
        serializer.collect_map(named)
    }
}

fn as_tokens<S: Serializer>(tokens: &[Candidate], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tokens.iter().map(describe))
}

fn describe(token: &Candidate) -> Token<'_> {
    Token {
        text: name(&token.bytes),
        logprob: logprob(token),
        bytes: &token.bytes,
    }
}

/// A token that is part of a character is written as its bytes, as OpenAI's completions write it.
fn name(bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = str::from_utf8(bytes) {
        return text.into();
    }
    let escapes: Vec<_> = bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect();
    format!("bytes:{}", escapes.concat()).into()
}

fn logprob(token: &Candidate) -> f32 {
    token.logprob.max(LOWEST_LOGPROB)
}
