//! An adapter's tensors, matched to a model's projections from their headers alone.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use warmset_inference::files::{self, ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILE};

use super::config::{AdapterConfig, needs_merging};
use crate::LoadError;
use crate::model::layout::{Place, Projection};
use crate::model::weights::{Checkpoint, WeightFile};
use crate::model::{Costs, Header, Outline};

/// What PEFT puts before a module's name.
const PREFIX: &str = "base_model.model.";
const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
/// Parts of a multimodal model that no text passes through.
const UNUSED_MODULES: [&str; 2] = ["vision_tower", "multi_modal_projector"];
/// Back ends multiply in blocks of this many columns.
const RANK_STEP: usize = 32;

/// An adapter that fits a model, and all that decides its need for memory.
#[derive(Debug, Clone)]
pub struct AdapterOutline {
    /// By layer.
    pub(super) deltas: BTreeMap<(usize, Site), Delta>,
}

/// What is added to the outputs of one of the model's matrices.
#[derive(Debug, Clone, Default)]
pub(super) struct Delta {
    pub inputs: usize,
    pub outputs: usize,
    pub terms: Vec<Term>,
}

/// One projection's part in a [`Delta`].
#[derive(Debug, Clone)]
pub(super) struct Term {
    pub module: String,
    pub a: Place,
    pub b: Place,
    pub scale: f32,
    pub first_output: usize,
}

impl Delta {
    /// The terms' ranks together, padded.
    pub(super) fn rank(&self) -> usize {
        let ranks = self.terms.iter().map(|term| term.a.shape.rows);
        ranks.sum::<usize>().next_multiple_of(RANK_STEP)
    }
}

/// What an adapter needs on a device, on top of its model's [`Footprint`](crate::Footprint).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct AdapterFootprint {
    pub weight_bytes: u64,
    pub workspace_bytes: u64,
    /// Host memory that is needed only while it loads.
    pub host_buffer_bytes: u64,
}

impl AdapterOutline {
    /// For an adapter on this machine. No matrix is read.
    pub fn read(model: &Outline, folder: &Path) -> Result<Self, LoadError> {
        Ok(open(model, folder, &|| {})?.0)
    }

    /// For an adapter whose files are elsewhere.
    pub fn of_safetensors(
        model: &Outline,
        config_json: &[u8],
        header: &Header,
    ) -> Result<Self, LoadError> {
        if model.is_encoder() {
            return Err(needs_merging("it would change an embedding model"));
        }
        let config = AdapterConfig::parse(config_json)?;
        let tensors: BTreeMap<_, _> = header.sizes().collect();
        let mut modules = modules(tensors.keys())?;
        let mut deltas = BTreeMap::new();
        for layer in 0..model.config.layers.len() {
            for (site, projections) in Site::ALL.into_iter().zip(model.layout.projections(layer)) {
                let mut delta = Delta::default();
                for projection in projections {
                    if let Some(module) = modules.remove(within_layers(&projection.name)) {
                        config.check_targeted(unprefixed(module), layer)?;
                        let (rank, scale) = config.rank_and_scale(unprefixed(module))?;
                        let [a, b] = factors(header, &tensors, module, &projection, rank)?;
                        delta.terms.push(Term {
                            module: unprefixed(module).to_owned(),
                            a,
                            b,
                            scale,
                            first_output: delta.outputs,
                        });
                    }
                    delta.inputs = projection.inputs;
                    delta.outputs += projection.outputs;
                }
                if !delta.terms.is_empty() {
                    deltas.insert((layer, site), delta);
                }
            }
        }
        match modules.into_values().next() {
            Some(module) => Err(for_another_model(format!(
                "it adapts {}, which the model does not have",
                unprefixed(module)
            ))),
            None if deltas.is_empty() => Err(damaged("it has no LoRA tensors for text")),
            None => Ok(Self { deltas }),
        }
    }

    /// Each needs a buffer of its own width.
    pub(super) fn ranks(&self) -> BTreeSet<usize> {
        self.deltas.values().map(Delta::rank).collect()
    }

    /// The outputs of the gate and the up projection together, if either is adapted anywhere.
    pub(super) fn gate_up_width(&self) -> Option<usize> {
        let mut deltas = self.deltas.iter();
        deltas.find_map(|(&(_, site), delta)| (site == Site::GateUp).then_some(delta.outputs))
    }

    pub(crate) fn footprint(&self, costs: &Costs) -> AdapterFootprint {
        let (tokens, matrix_bytes) = (costs.limits.tokens, &costs.adapter_matrix_bytes);
        let weights = self.deltas.values().map(|delta| {
            matrix_bytes(delta.rank(), delta.inputs) + matrix_bytes(delta.outputs, delta.rank())
        });
        let thin = (self.ranks().into_iter()).map(|rank| (costs.operand_bytes)(tokens, rank));
        let sums = (self.gate_up_width()).map(|width| (costs.floats_bytes)(tokens, width));
        // A delta's two matrices, a factor as it is stored and as `f32`, and a back end's own copy.
        let staged = (self.deltas.values())
            .map(|delta| 3 * delta.rank() * (delta.inputs + delta.outputs) * size_of::<f32>());
        AdapterFootprint {
            weight_bytes: weights.sum::<usize>() as u64,
            workspace_bytes: thin.chain(sums).sum::<usize>() as u64,
            host_buffer_bytes: staged.max().unwrap_or(0) as u64,
        }
    }
}

/// The adapted modules, by their names [`within_layers`].
fn modules<'a>(
    tensors: impl Iterator<Item = &'a String>,
) -> Result<BTreeMap<&'a str, &'a str>, LoadError> {
    let mut modules = BTreeMap::new();
    for name in tensors {
        if name.split('.').any(|part| UNUSED_MODULES.contains(&part)) {
            continue;
        }
        let module = FACTORS.iter().find_map(|factor| name.strip_suffix(factor));
        let Some(module) = module.filter(|module| module.contains("layers.")) else {
            return Err(needs_merging(format!(
                "with {} it changes more than the layers' projections",
                unprefixed(name)
            )));
        };
        match modules.insert(within_layers(module), module) {
            Some(other) if other != module => {
                return Err(damaged(format!("it has both {module} and {other}")));
            }
            _ => {}
        }
    }
    Ok(modules)
}

/// `0.mlp.up_proj`. What comes before that differs between releases of transformers.
fn within_layers(module: &str) -> &str {
    module.split_once("layers.").map_or(module, |parts| parts.1)
}

pub(super) fn unprefixed(name: &str) -> &str {
    name.strip_prefix(PREFIX).unwrap_or(name)
}

/// A module's `A` and `B`.
fn factors(
    header: &Header,
    tensors: &BTreeMap<String, Vec<usize>>,
    module: &str,
    projection: &Projection,
    rank: usize,
) -> Result<[Place; 2], LoadError> {
    let &Projection {
        inputs, outputs, ..
    } = projection;
    let find = |factor: &str, needed: [usize; 2], rank_axis: usize| {
        let name = format!("{module}{factor}");
        let shown = unprefixed(&name);
        match tensors.get(&name) {
            None => Err(damaged(format!("it has no tensor {shown}"))),
            Some(sizes) if *sizes == needed => header.place(&name, sizes),
            Some(sizes) if sizes.get(rank_axis) != Some(&rank) => Err(damaged(format!(
                "{shown} has shape {sizes:?}, but the config gives it rank {rank}"
            ))),
            Some(sizes) => Err(for_another_model(format!(
                "{shown} has shape {sizes:?}, and the model needs {needed:?}"
            ))),
        }
    };
    Ok([
        find(FACTORS[0], [rank, inputs], 0)?,
        find(FACTORS[1], [outputs, rank], 1)?,
    ])
}

pub(super) fn damaged(problem: impl std::fmt::Display) -> LoadError {
    LoadError::corrupt(ADAPTER_WEIGHT_FILE, problem)
}

pub(super) fn for_another_model(difference: impl std::fmt::Display) -> LoadError {
    LoadError::Unsupported(format!(
        "{difference}; run it on the model that it was trained on"
    ))
}

/// One of a decoder layer's matrices. It may hold several projections of the same input.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Site {
    Qkv,
    AttentionOut,
    GateUp,
    Down,
}

impl Site {
    pub(super) const ALL: [Self; 4] = [Self::Qkv, Self::AttentionOut, Self::GateUp, Self::Down];
}

/// Opens an adapter's folder, and reads no matrix.
pub(crate) fn open<'a>(
    model: &Outline,
    folder: &Path,
    on_read: &'a (dyn Fn() + Sync),
) -> Result<(AdapterOutline, Checkpoint<'a>), LoadError> {
    let (config, file) = read_files(folder)?;
    let header = Header::read(&file.name, file.bytes, |range| file.read(range))?;
    let outline = AdapterOutline::of_safetensors(model, config.as_bytes(), &header)?;
    Ok((outline, Checkpoint::new(vec![file], on_read)))
}

/// The text of the config, and the file of weights.
pub(super) fn read_files(folder: &Path) -> Result<(String, WeightFile), LoadError> {
    let opened = files::read_text(folder, ADAPTER_CONFIG_FILE)
        .and_then(|config| Ok((config, WeightFile::open(&folder.join(ADAPTER_WEIGHT_FILE))?)));
    opened.map_err(|error| match error {
        LoadError::Missing { file } => LoadError::Unsupported(format!(
            "there is no {file}; name the folder that PEFT's save_pretrained wrote"
        )),
        other => other,
    })
}
