//! A model outside a cluster: the flags that name it, its admission, and `warmset-worker inspect`.

mod inspect;
mod options;

use anyhow::{Context, Result, anyhow};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use warmset_core::{Revisions, Variant};
use warmset_engine::{Device, DeviceError, Engine, Outline};
use warmset_hub::{ModelStore, OnProgress, Part, Version};
use warmset_openai::ModelName;
use warmset_storage::{CancelToken, Storage};

use self::options::{DeviceChoice, ModelSource};
use crate::admission::{Demand, Held, Supply, Verdict};
use crate::models::{Adapter, Model, Versions, fingerprint};

pub use self::inspect::{InspectOptions, inspect};
pub use self::options::ModelOptions;

/// A model at one revision, of which nothing has been fetched.
pub struct PinnedModel<'a> {
    options: &'a ModelOptions,
    versions: Versions,
    adapter: Option<Version>,
    /// A signal ends the process, and the cache is safe against that at every point.
    never: CancelToken,
}

/// What the headers of a model and its adapter say.
struct Measured<'a> {
    model: Model<'a>,
    outline: Outline,
    adapter: Option<Adapter<'a>>,
    demand: Demand,
}

impl ModelOptions {
    pub fn pin(&self) -> Result<PinnedModel<'_>> {
        let never = CancelToken::default();
        let pin = |part, source: &ModelSource| {
            let version = match source {
                ModelSource::Uri(uri) => {
                    let store = ModelStore::new(self.cache_dir()?, Storage::standalone())?;
                    store.pin(part, uri, None, &never)
                }
                ModelSource::Path(path) => Version::of_path(part, path, &never),
            };
            version.with_context(|| self.cannot_load())
        };
        let model = pin(Part::Model, &self.model)?;
        let blend = (self.blend.as_ref().map(|other| pin(Part::Blend, other))).transpose()?;
        let adapter = (self.adapter.as_ref().map(|it| pin(Part::Adapter, it))).transpose()?;
        Ok(PinnedModel {
            options: self,
            versions: Versions {
                model,
                blend: blend.zip(self.blend_alpha),
            },
            adapter,
            never,
        })
    }

    fn cannot_load(&self) -> String {
        format!("cannot load {}", self.model)
    }

    fn open_device(&self) -> Result<Device> {
        let cpu = || Device::cpu(self.threads.unwrap_or_else(warmset_engine::default_threads));
        let cuda = |ordinal| {
            Device::cuda(ordinal)
                .with_context(|| format!("cannot use cuda:{ordinal} (--device cpu needs no GPU)"))
        };
        Ok(match self.device {
            DeviceChoice::Cpu => cpu(),
            DeviceChoice::Cuda(ordinal) => cuda(ordinal)?,
            DeviceChoice::Auto => match Device::cuda_uuids() {
                Ok(gpus) if gpus.is_empty() => cpu(),
                Ok(_) => cuda(0)?,
                Err(DeviceError::NoDriver(_)) => cpu(),
                Err(error) => {
                    tracing::warn!("there is a CUDA driver, but it does not start: {error}");
                    cpu()
                }
            },
        })
    }
}

impl PinnedModel<'_> {
    pub fn name(&self) -> ModelName {
        let name = match &self.options.model {
            ModelSource::Uri(uri) => Variant::from(uri.clone()).name(),
            path @ ModelSource::Path(_) => path.to_string(),
        };
        ModelName {
            name: match self.options.quantization {
                Some(quantization) => format!("{name}:{quantization}"),
                None => name,
            },
            revision: fingerprint(&self.revisions(), self.options.blend_alpha),
        }
    }

    /// Its fingerprint, and the one that it has in version 1 of the format.
    pub fn fingerprints(&self) -> [String; 2] {
        let first = |version: &Version| version.commit_v1().to_string();
        let revisions = Revisions {
            model: first(&self.versions.model),
            blend: (self.versions.blend.as_ref()).map(|(other, _)| first(other)),
            adapter: self.adapter.as_ref().map(first),
        };
        [self.revisions(), revisions].map(|it| fingerprint(&it, self.options.blend_alpha))
    }

    /// The hub's commits, or fingerprints of the files.
    fn revisions(&self) -> Revisions {
        let adapter = self.adapter.as_ref().map(|adapter| &adapter.commit);
        self.versions.commits().revisions(adapter)
    }

    /// Admits, fetches and loads the model.
    pub fn load(&self) -> Result<Engine> {
        let device = self.options.open_device()?;
        tracing::info!("using {device}");
        tracing::info!("loading {} at {}", self.options.model, self.name().revision);
        (self.load_on(&device)).with_context(|| self.options.cannot_load())
    }

    fn load_on(&self, device: &Device) -> Result<Engine> {
        let bar = download_bar();
        let show = |name: &str, held_bytes, size_bytes| {
            if bar.length() != Some(size_bytes) {
                bar.set_length(size_bytes);
                bar.set_message(name.escape_debug().to_string());
            }
            bar.set_position(held_bytes);
        };
        let Measured {
            mut model,
            mut adapter,
            demand,
            ..
        } = self.measure(device, &show)?;
        let admit =
            || (judge(device, &demand)?.admit()).map_err(|refusal| anyhow!("{}", refusal.message));
        admit()?;
        adapter.iter().try_for_each(Adapter::fetch)?;
        model.fetch()?;
        // A download can take long enough for the memory to change hands.
        let room = admit()?;
        if room.context_length < demand.footprint.full_context_length() {
            let tokens = room.context_length;
            tracing::warn!("the context is cut to the {tokens} tokens that memory holds");
        }
        let mut engine = model.load(device)?;
        if let Some(adapter) = &mut adapter {
            adapter.load(&mut engine)?;
        }
        engine.resize(room);
        engine.wake()?;
        Ok(engine)
    }

    fn measure<'a>(&'a self, device: &Device, on_progress: OnProgress<'a>) -> Result<Measured<'a>> {
        let mut model =
            (self.versions).open(self.options.quantization, &self.never, on_progress)?;
        let outline = model.outline()?;
        let measure =
            |version| Adapter::measure(version, &outline, device, &self.never, on_progress);
        let adapter = self.adapter.as_ref().map(measure).transpose()?;
        let demand = (Demand::measure(device, &outline)?.sized(self.options.sizing()))
            .with_adapter(adapter.as_ref().map(|adapter| adapter.footprint));
        Ok(Measured {
            model,
            outline,
            adapter,
            demand,
        })
    }
}

fn judge(device: &Device, demand: &Demand) -> Result<Verdict> {
    let supply = Supply::measure(device, Held::default())?;
    Ok(Verdict::new(demand, supply))
}

fn download_bar() -> ProgressBar {
    let template = "{msg} {wide_bar} {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}";
    ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
        .with_style(ProgressStyle::with_template(template).expect("the template is well formed"))
        .with_finish(ProgressFinish::AndClear)
}
