//! A loaded model and the requests that it is answering.

use std::path::Path;

use crate::answer::Answer;
use crate::cpu::Cpu;
use crate::cuda::Cuda;
use crate::device::Kind;
use crate::model::config::Config;
use crate::model::weights::Checkpoint;
use crate::model::{Llama, Model, files};
use crate::sampling::NO_TOKEN;
use crate::schedule::{Batch, PAGE_TOKENS, Scheduler};
use crate::text::Codec;
use crate::{CONFIG_FILE, Completion, Device, DeviceError, LoadError, Request, RequestError};

/// One model on one device. Dropping it frees the model's memory.
pub struct Engine {
    model: Box<dyn Model>,
    codec: Codec,
    scheduler: Scheduler<Answer>,
    batch: Batch,
    context_length: usize,
}

impl Engine {
    pub fn load(device: &Device, folder: &Path) -> Result<Self, LoadError> {
        let config = Config::parse(files::read_text(folder, CONFIG_FILE)?.as_bytes())?;
        let checkpoint = Checkpoint::open(folder)?;
        // A small model's tokenizer takes as long to read as its weights.
        let (model, codec) = std::thread::scope(|scope| {
            let codec = scope.spawn(|| Codec::load(folder, &config));
            (load_model(device, &config, &checkpoint), codec.join())
        });
        // The tokenizers library panics on some malformed files.
        let unreadable = |_| {
            Err(LoadError::corrupt(
                files::TOKENIZER_FILE,
                "it cannot be parsed",
            ))
        };
        let (codec, model) = (codec.unwrap_or_else(unreadable)?, model?);
        Ok(Self {
            scheduler: Scheduler::new(model.limits(), model.kv_pages()),
            context_length: config.max_positions.min(model.kv_pages() * PAGE_TOKENS),
            batch: Batch::default(),
            model,
            codec,
        })
    }

    /// The most tokens in a prompt and its answer: the model's limit, cut to what memory holds.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// The device memory set aside for weights, buffers and the KV cache.
    pub fn resident_bytes(&self) -> u64 {
        self.model.allocated_bytes() as u64
    }

    /// Queues a request. Its [`Completion`] will carry `id`.
    pub fn submit(&mut self, id: u64, request: Request) -> Result<(), RequestError> {
        request.check()?;
        let prompt = self.codec.encode(&request.prompt, self.context_length)?;
        let room = self.context_length.saturating_sub(prompt.len());
        let max_tokens = request.max_tokens.unwrap_or(room.max(1));
        if max_tokens > room {
            return Err(RequestError::PromptTooLong {
                prompt_tokens: prompt.len(),
                max_tokens,
                context_length: self.context_length,
            });
        }
        self.scheduler
            .push(Answer::new(id, request, prompt, max_tokens));
        Ok(())
    }

    /// Whether the next step could use another request. More may be queued, but will only wait.
    pub fn has_room(&self) -> bool {
        self.scheduler.has_room()
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// Drops every request, and keeps the model loaded.
    pub fn abort_all(&mut self) {
        self.scheduler.clear();
    }

    /// Runs one forward pass, and returns the requests that it finished.
    /// After an error, every request has been dropped.
    pub fn step(&mut self) -> Result<Vec<Completion>, DeviceError> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        self.advance().inspect_err(|_| self.abort_all())?;
        let finished = self.scheduler.remove(Answer::is_finished);
        Ok(finished
            .map(|answer| answer.complete(&self.codec))
            .collect())
    }

    fn advance(&mut self) -> Result<(), DeviceError> {
        self.scheduler.plan(&mut self.batch);
        let tokens = self.model.forward(&self.batch)?;
        if tokens.contains(&NO_TOKEN) {
            return Err(DeviceError::NotANumber);
        }
        for (output, (answer, token)) in self.scheduler.awaiting_token().zip(tokens).enumerate() {
            let logits = answer.wants_logits().then(|| self.model.logits(output));
            answer.push(token, logits.transpose()?, &self.codec);
        }
        Ok(())
    }
}

fn load_model(
    device: &Device,
    config: &Config,
    checkpoint: &Checkpoint,
) -> Result<Box<dyn Model>, LoadError> {
    Ok(match &device.0 {
        &Kind::Cpu(instructions, threads) => Box::new(Llama::load(config, checkpoint, |_| {
            Ok(Cpu::new(instructions, threads, config))
        })?),
        Kind::Cuda(gpu) => Box::new(Llama::load(config, checkpoint, |precision| {
            Cuda::new(gpu, config, precision)
        })?),
    })
}
