//! A loaded model and the requests that it is answering.

use std::path::Path;

use crate::answer::Answer;
use crate::backend::Backend;
use crate::cpu::Cpu;
use crate::cuda::Cuda;
use crate::device::Kind;
use crate::model::config::Config;
use crate::model::weights::{Checkpoint, Precision};
use crate::model::{self, Loaded, Model, files};
use crate::sampling::NO_TOKEN;
use crate::schedule::{Batch, PAGE_TOKENS, Scheduler};
use crate::text::Codec;
use crate::{
    CONFIG_FILE, Completion, Device, DeviceError, Footprint, LoadError, Request, RequestError,
};

/// One model on one device. Dropping it frees the model's memory.
///
/// An engine that is awake takes much of the free memory for its KV cache. To keep several models
/// on a device, [`Self::rest`] the one before loading or waking the next.
pub struct Engine {
    model: Box<dyn Model>,
    codec: Codec,
    scheduler: Scheduler<Answer>,
    batch: Batch,
    context_length: usize,
    awake: bool,
}

impl Engine {
    pub fn load(device: &Device, folder: &Path) -> Result<Self, LoadError> {
        let (config, checkpoint) = open(folder)?;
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
        let (codec, mut model) = (codec.unwrap_or_else(unreadable)?, model?);
        let kv_pages = model.wake(1)?;
        Ok(Self {
            scheduler: Scheduler::new(model.limits(), kv_pages),
            context_length: config.max_positions.min(kv_pages * PAGE_TOKENS),
            awake: true,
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
        self.model.resident_bytes() as u64
    }

    /// The host memory that holds the weights while they are parked.
    pub fn parked_bytes(&self) -> u64 {
        self.model.parked_bytes() as u64
    }

    /// Frees the KV cache and the buffers, and keeps the weights on the device.
    pub fn rest(&mut self) {
        self.awake = false;
        self.model.rest();
    }

    /// Rests, and moves the weights from a GPU to host memory.
    pub fn park(&mut self) -> Result<(), DeviceError> {
        self.awake = false;
        self.model.park()
    }

    /// Undoes [`Self::rest`] and [`Self::park`], as [`Self::step`] does by itself. It needs room for
    /// the same context length as before; without it, the model stays as it was.
    pub fn wake(&mut self) -> Result<(), DeviceError> {
        if !self.awake {
            let kv_pages = self.model.wake(self.context_length.div_ceil(PAGE_TOKENS))?;
            self.scheduler.use_new_cache(kv_pages);
            self.awake = true;
        }
        Ok(())
    }

    /// Queues a request. Its [`Completion`] will carry `id`.
    pub fn submit(&mut self, id: u64, request: Request) -> Result<(), RequestError> {
        request.check(self.codec.vocab())?;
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
        for answer in Answer::all(id, request, &prompt, max_tokens, &self.codec) {
            self.scheduler.push(answer);
        }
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
            .filter_map(|answer| answer.complete(&self.codec))
            .collect())
    }

    fn advance(&mut self) -> Result<(), DeviceError> {
        self.wake()?;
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

/// What the model in `folder` would need on `device`. No weights are read.
pub fn footprint(device: &Device, folder: &Path) -> Result<Footprint, LoadError> {
    let (config, checkpoint) = open(folder)?;
    let weights = model::precision(&config, &checkpoint)?;
    Ok(match device.0 {
        Kind::Cpu(..) => Footprint::new(&config, weights, Precision::F32, Cpu::LIMITS),
        Kind::Cuda(_) => Footprint::new(&config, weights, weights, Cuda::LIMITS),
    })
}

fn open(folder: &Path) -> Result<(Config, Checkpoint), LoadError> {
    let config = Config::parse(files::read_text(folder, CONFIG_FILE)?.as_bytes())?;
    Ok((config, Checkpoint::open(folder)?))
}

fn load_model(
    device: &Device,
    config: &Config,
    checkpoint: &Checkpoint,
) -> Result<Box<dyn Model>, LoadError> {
    Ok(match &device.0 {
        &Kind::Cpu(instructions, threads) => {
            let cpu = Cpu::new(instructions, threads, config);
            Box::new(Loaded::new(cpu, config, checkpoint)?)
        }
        Kind::Cuda(gpu) => {
            let cuda = Cuda::new(gpu, config, model::precision(config, checkpoint)?)?;
            Box::new(Loaded::new(cuda, config, checkpoint)?)
        }
    })
}
