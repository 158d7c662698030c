//! Log-probabilities, which each endpoint gives in a shape of its own.
//!
//! They can be nearly all of a line, so they borrow from the answer and never become a JSON tree.

use serde::{Serialize, Serializer};
use warmset_engine::{Candidate, Request, TokenLogprobs};

/// The most in one request's answers together. So many make a line of about 70 MB.
pub const MAX_LOGPROBS: usize = 1_000_000;
/// JSON has no infinity, so this stands for a token that is all but impossible, as at OpenAI.
const LOWEST_LOGPROB: f32 = -9999.0;

/// The longest that each answer can be within [`MAX_LOGPROBS`], if the request asks for any.
pub fn affordable_tokens(request: &Request) -> Option<usize> {
    Some(MAX_LOGPROBS / (request.choices * (request.top_logprobs? + 1)))
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs<'a> {
    Chat {
        content: Vec<Step<'a>>,
        refusal: (),
    },
    Completions {
        tokens: Vec<&'a str>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<ByText<'a>>,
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
    text: &'a str,
    logprob: f32,
    bytes: Option<&'a [u8]>,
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

pub fn completions(steps: &[TokenLogprobs]) -> Logprobs<'_> {
    let chosen = || steps.iter().map(|step| &step.chosen);
    let offsets = chosen().scan(0, |next, token| {
        Some(std::mem::replace(next, *next + token.text.chars().count()))
    });
    Logprobs::Completions {
        tokens: chosen().map(|token| token.text.as_str()).collect(),
        token_logprobs: chosen().map(logprob).collect(),
        top_logprobs: steps.iter().map(ByText).collect(),
        text_offset: offsets.collect(),
    }
}

impl Serialize for ByText<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut named = Vec::<(&str, f32)>::new();
        for token in self.0.top.iter().chain([&self.0.chosen]) {
            // Parts of a character all print alike. The likeliest keeps the name.
            if named.iter().all(|&(text, _)| text != token.text) {
                named.push((&token.text, logprob(token)));
            }
        }
        serializer.collect_map(named)
    }
}

fn as_tokens<S: Serializer>(tokens: &[Candidate], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(tokens.iter().map(describe))
}

fn describe(token: &Candidate) -> Token<'_> {
    // The text of a token that is part of a character does not tell its bytes.
    let is_whole = !token.text.contains(char::REPLACEMENT_CHARACTER);
    Token {
        text: &token.text,
        logprob: logprob(token),
        bytes: is_whole.then_some(token.text.as_bytes()),
    }
}

fn logprob(token: &Candidate) -> f32 {
    token.logprob.max(LOWEST_LOGPROB)
}
