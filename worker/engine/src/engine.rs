//! A loaded model and the requests that it is answering.

mod embedding;
mod generating;
mod weights;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::allowance::Allowance;
use crate::answer::Answer;
use crate::cpu::Cpu;
use crate::cuda::Cuda;
use crate::device::Kind;
use crate::embedding::{Embedder, Queue};
use crate::grammar::Grammars;
use crate::intake::Work;
use crate::model::weights::Checkpoint;
use crate::model::{Loaded, Model, Source};
use crate::schedule::{Batch, CacheHome, PAGE_TOKENS, Scheduler};
use crate::text::{Codec, TokenBytes};
use crate::{
    Device, DeviceError, Finished, Intake, LoadError, Outline, Prepared, Reply, RequestError, Room,
};

/// One model on one device. Dropping it frees the model's memory.
///
/// An engine that is awake takes much of the free memory for its KV cache. To keep several models
/// on a device, [`Self::rest`] the one before loading or waking the next.
pub struct Engine {
    model: Box<dyn Model>,
    outline: Outline,
    codec: Arc<Codec>,
    /// The model's own, while an adapter's takes its place.
    base_codec: Option<Arc<Codec>>,
    token_bytes: TokenBytes,
    grammars: Arc<Grammars>,
    /// An encoder has this, and its requests wait in `texts`. A decoder's are the scheduler's.
    embedder: Option<Embedder>,
    texts: Queue,
    scheduler: Scheduler<Answer>,
    batch: Batch,
    /// The last step's token for each of its outputs.
    drawn: Vec<u32>,
    context_length: usize,
    allowance: Allowance,
    awake: bool,
}

impl Engine {
    /// Loads and wakes a model, with as much of its context as a GPU has memory for.
    pub fn load<'a>(device: &Device, source: impl Into<Source<'a>>) -> Result<Self, LoadError> {
        let mut engine = Self::load_at_rest(device, source, &|| {})?;
        engine.allowance.least_kv_pages = 1;
        engine.wake()?;
        if !engine.is_embedder() {
            let kv_pages = engine.allowance.most_kv_pages;
            engine.context_length = engine.context_length.min(kv_pages * PAGE_TOKENS);
        }
        engine.allowance.least_kv_pages = engine.context_length.div_ceil(PAGE_TOKENS);
        Ok(engine)
    }

    /// Loads only the weights. `on_read` is called for each block of them, on several threads.
    pub fn load_at_rest<'a>(
        device: &Device,
        source: impl Into<Source<'a>>,
        on_read: &(dyn Fn() + Sync),
    ) -> Result<Self, LoadError> {
        let (outline, checkpoint, text) = source.into().open(on_read)?;
        let load = || load_model(device, &outline, &checkpoint);
        let (model, codec) = text.codec_beside(&outline.config, load)?;
        let footprint = device.footprint(&outline);
        let room = footprint.room(footprint.max_context_length, u64::MAX);
        let home = if device.is_gpu() {
            CacheHome::Gpu
        } else {
            CacheHome::Host
        };
        Ok(Self {
            grammars: Arc::default(),
            embedder: Embedder::of(&outline.config),
            texts: Queue::default(),
            scheduler: Scheduler::new(model.limits(), home, outline.config.short_context()),
            context_length: room.context_length as usize,
            allowance: Allowance::new(model.limits(), room, outline.is_encoder()),
            awake: false,
            batch: Batch::default(),
            drawn: Vec::new(),
            model,
            outline,
            token_bytes: TokenBytes::new(codec.vocab()),
            codec: Arc::new(codec),
            base_codec: None,
        })
    }

    /// The most tokens in a prompt and its answer: the model's limit, cut to what memory holds.
    pub fn context_length(&self) -> usize {
        self.context_length
    }

    /// Rests, and will wake with this room and a whole batch. It drops every request.
    pub fn resize(&mut self, room: Room) {
        self.abort_all();
        self.rest();
        self.context_length = room.context_length as usize;
        self.allowance = Allowance::new(self.model.limits(), room, self.is_embedder());
    }

    pub fn is_on_gpu(&self) -> bool {
        self.scheduler.home() == CacheHome::Gpu
    }

    pub fn is_awake(&self) -> bool {
        self.awake
    }

    /// The most requests that run at once, if a lack of memory has lowered it.
    pub fn shrunk_batch(&self) -> Option<usize> {
        let limits = self.allowance.limits;
        (limits != self.model.limits()).then_some(limits.sequences)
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
        self.wake_freeing(&mut || false)
    }

    /// [`Self::wake`], with the recovery of [`Self::step_freeing`].
    pub fn wake_freeing(&mut self, free: &mut dyn FnMut() -> bool) -> Result<(), DeviceError> {
        self.insist(free, |_| Ok(()))
    }

    /// Does `work` on the awake model, as often as there is something to give up for its memory.
    fn insist<T>(
        &mut self,
        free: &mut dyn FnMut() -> bool,
        work: impl Fn(&mut Self) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        let before = self.allowance;
        loop {
            let error = match self.take_memory().and_then(|()| work(self)) {
                Err(error @ DeviceError::OutOfMemory { .. }) => error,
                outcome => return outcome,
            };
            // The step may have been cut off anywhere, so its sequences are computed again.
            self.rest();
            if !free() {
                let halved = self.allowance.halved();
                self.allowance = halved.unwrap_or(before);
                halved.ok_or(error)?;
            }
        }
    }

    fn take_memory(&mut self) -> Result<(), DeviceError> {
        if !self.awake {
            let kv_pages = self.model.wake(self.allowance)?;
            self.allowance.most_kv_pages = kv_pages;
            (self.scheduler).use_new_cache(self.allowance.limits, kv_pages);
            self.awake = true;
        }
        Ok(())
    }

    /// Drops every request, and all that the KV cache knows of prompts.
    fn forget_prompts(&mut self) {
        self.abort_all();
        self.scheduler.distrust_cache();
    }

    /// Takes another tokenizer, and drops all that was derived from the last.
    fn use_codec(&mut self, codec: Arc<Codec>) {
        self.token_bytes = TokenBytes::new(codec.vocab());
        self.grammars = Arc::default();
        self.codec = codec;
    }

    /// It prepares requests for the present context length.
    pub fn intake(&self) -> Intake {
        Intake {
            codec: Arc::clone(&self.codec),
            grammars: Arc::clone(&self.grammars),
            embedder: self.embedder.clone(),
            context_length: self.context_length,
            date: SystemTime::now(),
        }
    }

    /// Queues a request from this engine's [`Intake`]. It ends once the steps that it has been in
    /// have taken `time_limit`; waiting does not count.
    pub fn enqueue(
        &mut self,
        id: u64,
        request: Prepared,
        time_limit: Option<Duration>,
    ) -> Result<(), RequestError> {
        let time_limit = time_limit.unwrap_or(Duration::MAX);
        match request.0 {
            Work::Generation(_) if self.is_embedder() => return Err(RequestError::DoesNotGenerate),
            Work::Embedding(_) if !self.is_embedder() => return Err(RequestError::DoesNotEmbed),
            Work::Generation(request) => {
                request.check_fit(self.context_length)?;
                let grammar =
                    (request.schema.as_ref()).map(|it| self.grammars.get(it, &self.codec));
                let grammar = grammar.transpose()?;
                for answer in Answer::all(id, *request, grammar, time_limit, &self.codec) {
                    self.scheduler.push(answer);
                }
            }
            Work::Embedding(request) => {
                request.check_fit(self.context_length)?;
                self.texts.push(id, request, time_limit);
            }
        }
        Ok(())
    }

    /// Whether the next step could use another request. More may be queued, but will only wait.
    pub fn has_room(&self) -> bool {
        self.scheduler.has_room()
            && self.texts.has_room(self.allowance.limits)
            && self.grammars.has_room()
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle() && self.texts.is_idle()
    }

    /// Drops every request, and keeps the model loaded.
    pub fn abort_all(&mut self) {
        self.abort(|_| true);
    }

    /// Drops the requests with these ids.
    pub fn abort(&mut self, unwanted: impl Fn(u64) -> bool) {
        self.scheduler.discard(|answer| unwanted(answer.id()));
        self.texts.discard(unwanted);
    }

    /// Runs one forward pass, and returns the requests that it finished. After an error, every
    /// request has been dropped.
    ///
    /// When memory runs out, `free` is asked for some until it says that it has none. Then the batch
    /// is halved until the step succeeds. No request is lost on the way.
    pub fn step_freeing(
        &mut self,
        free: &mut dyn FnMut() -> bool,
    ) -> Result<Vec<Finished>, DeviceError> {
        if self.is_idle() {
            return Ok(Vec::new());
        }
        let finished = if self.is_embedder() {
            self.embed(free)
        } else {
            self.generate(free)
        };
        finished.inspect_err(|_| self.forget_prompts())
    }

    fn step_for<T>(&mut self, kind: fn(Reply) -> Option<T>) -> Result<Vec<T>, DeviceError> {
        let finished = self.step_freeing(&mut || false)?.into_iter();
        let replies: Option<_> = finished.map(|request| kind(request.into_reply())).collect();
        replies.ok_or_else(|| DeviceError::Failed("the model was stepped as the wrong kind".into()))
    }
}

fn load_model(
    device: &Device,
    outline: &Outline,
    checkpoint: &Checkpoint,
) -> Result<Box<dyn Model>, LoadError> {
    let config = &outline.config;
    Ok(match &device.0 {
        &Kind::Cpu(instructions, threads) => {
            let cpu = Cpu::new(instructions, threads, outline)?;
            Box::new(Loaded::new(cpu, outline, checkpoint)?)
        }
        Kind::Cuda(gpu) => {
            let cuda = Cuda::new(gpu, config, &outline.formats())?;
            Box::new(Loaded::new(cuda, outline, checkpoint)?)
        }
    })
}
