//! Between OpenAI's requests and the built-in engine.

use warmset_engine::{Finished, Intake, Prepared};
use warmset_openai::{Call, Recipient, Rejection, Shape};

/// Checks and tokenises a request.
pub fn prepare(call: Call, intake: &Intake) -> Result<(Prepared, Shape), Rejection> {
    match call {
        Call::Embed(request, encoding) => Ok((
            intake.prepare_embedding(request)?,
            Shape::Embeddings(encoding),
        )),
        Call::Generate(generation) => generation.prepare(intake.sampling(), |request, limit| {
            let prepared = intake.prepare_with_default(request, limit)?;
            let prompt_tokens = prepared.prompt_tokens();
            Ok((prepared, prompt_tokens))
        }),
    }
}

/// Roughly the length of a request's output line, without the work of making it.
pub fn expected_bytes(recipient: &Recipient, request: &Finished) -> usize {
    let frame = 512 + recipient.custom_id.as_ref().map_or(0, String::len);
    frame + 4 * request.completion_tokens() + 70 * request.candidates() + 12 * request.numbers()
}
