//! Streams a batch through the engine: read, submit, step, write.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};
use warmset_engine::{Completion, Engine};

use super::input::{Line, Lines, MAX_LINE_BYTES};
use super::output::Output;
use super::progress::Progress;
use super::window::Window;
use crate::openai::{Envelope, ModelName, Recipient, Rejection, Shape};

/// Writes exactly one line to `output` for each of `input`, in the same order.
pub fn run(
    engine: &mut Engine,
    model: &ModelName,
    input: &mut Lines,
    output: &mut Output,
    progress: &mut Progress,
) -> Result<()> {
    let mut run = Run {
        engine,
        model,
        progress,
        window: Window::default(),
        running: HashMap::new(),
        first_lines: HashMap::new(),
    };
    let mut has_more = true;
    while has_more || !run.engine.is_idle() {
        if has_more && run.engine.has_room() && !run.window.is_full() {
            match input.read().context("cannot read the input")? {
                Some(line) => run.admit(&line),
                None => has_more = false,
            }
        } else {
            for completion in run.engine.step()? {
                run.finish(&completion);
            }
        }
        while let Some(line) = run.window.pop() {
            output
                .write_line(&line)
                .context("cannot write the output")?;
        }
    }
    Ok(())
}

struct Run<'a> {
    engine: &'a mut Engine,
    model: &'a ModelName,
    progress: &'a mut Progress,
    window: Window,
    /// By position in the output, which is also the engine's id for the request.
    running: HashMap<u64, (Recipient, Shape)>,
    /// Where each `custom_id` was first used. This alone grows with the file, so it holds digests.
    first_lines: HashMap<[u8; 16], u64>,
}

impl Run<'_> {
    fn admit(&mut self, line: &Line) {
        let position = self.window.reserve();
        let mut recipient = Recipient {
            position,
            line_number: line.number,
            custom_id: None,
        };
        match self.submit(line, &mut recipient) {
            Ok(shape) => {
                self.running.insert(position, (recipient, shape));
            }
            Err(rejection) => {
                recipient.custom_id = recipient
                    .custom_id
                    .or_else(|| Envelope::salvage_custom_id(&line.bytes));
                self.progress
                    .count_failure(|| recipient.explain(&rejection));
                self.window.fill(position, recipient.reject(&rejection));
            }
        }
    }

    fn submit(&mut self, line: &Line, recipient: &mut Recipient) -> Result<Shape, Rejection> {
        if line.is_too_long {
            let message = format!(
                "longer than the limit of {} MiB; shorten it",
                MAX_LINE_BYTES >> 20
            );
            return Err(Rejection::line("line_too_long", message));
        }
        let envelope = Envelope::parse(&line.bytes)?;
        let custom_id = recipient.custom_id.insert(envelope.custom_id()?.to_owned());
        self.claim(custom_id, line.number)?;
        let (request, shape) = envelope.into_request(&warmset_core::Parameters::default())?;
        self.engine.submit(recipient.position, request)?;
        Ok(shape)
    }

    fn claim(&mut self, custom_id: &str, line_number: u64) -> Result<(), Rejection> {
        let digest = Sha256::digest(custom_id);
        match self
            .first_lines
            .entry(std::array::from_fn(|index| digest[index]))
        {
            Entry::Vacant(first) => {
                first.insert(line_number);
                Ok(())
            }
            Entry::Occupied(first) => Err(Rejection::line(
                "duplicate_custom_id",
                format!(
                    "line {} has the same 'custom_id'; give each line its own",
                    first.get()
                ),
            )),
        }
    }

    fn finish(&mut self, completion: &Completion) {
        let (recipient, shape) = (self.running.remove(&completion.id))
            .expect("the engine completes only what it was given");
        self.progress.count_answer(completion);
        self.window.fill(
            recipient.position,
            recipient.answer(shape, self.model, completion),
        );
    }
}
