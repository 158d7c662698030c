//! A decoder's steps.

use std::time::Instant;

use super::Engine;
use crate::answer::Answer;
use crate::sampling::NO_TOKEN;
use crate::{Completion, DeviceError, Finished, Reply, Request, RequestError};

impl Engine {
    /// Queues a request. Its [`Completion`] will carry `id`.
    pub fn submit(&mut self, id: u64, request: Request) -> Result<(), RequestError> {
        self.enqueue(id, self.intake().prepare(request)?, None)
    }

    /// [`Self::step_freeing`] for a model that generates text, and has the device to itself.
    pub fn step(&mut self) -> Result<Vec<Completion>, DeviceError> {
        self.step_for(Reply::into_completion)
    }

    /// Tells what each running request has added to its text since the last call, after its id.
    /// The pieces, joined, are the start of its [`Completion::text`]. Steps decode no text for this.
    pub fn preview(&mut self, mut tell: impl FnMut(u64, &str)) {
        for (answer, _) in self.scheduler.planned() {
            let id = answer.id();
            match answer.preview(&self.codec) {
                "" => {}
                text => tell(id, text),
            }
        }
    }

    pub(super) fn generate(
        &mut self,
        free: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Finished>, DeviceError> {
        let step_time = self.insist(free, |engine| {
            let started = Instant::now();
            engine.scheduler.plan(&mut engine.batch);
            engine.model.forward(&engine.batch)?;
            // A GPU is still at work on the pass.
            engine.list_masks();
            engine.drawn.resize(engine.batch.outputs.len(), NO_TOKEN);
            engine.model.draw(&engine.batch, &mut engine.drawn)?;
            Ok(started.elapsed())
        })?;
        if self.drawn.contains(&NO_TOKEN) {
            return Err(DeviceError::NotANumber);
        }
        let mut drawn = self.drawn.iter().enumerate();
        for (answer, outputs) in self.scheduler.planned() {
            for (output, &token) in drawn.by_ref().take(outputs) {
                let logits = answer.wants_logits().then(|| self.model.logits(output));
                answer.push(
                    token,
                    logits.transpose()?,
                    &self.codec,
                    &mut self.token_bytes,
                );
            }
            answer.spend(step_time);
        }
        let finished = self.scheduler.remove(Answer::is_finished);
        Ok(finished
            .filter_map(|answer| answer.finish(&self.codec))
            .collect())
    }

    fn list_masks(&mut self) {
        let mut end = 0;
        for (answer, outputs) in self.scheduler.planned() {
            end += outputs;
            if outputs > 0 {
                answer.mask(end - 1, &mut self.batch.logit_edits.masks);
            }
        }
    }
}
