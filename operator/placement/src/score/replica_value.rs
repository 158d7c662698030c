//! What a copy of a model on a GPU is worth: the waiting that it spares jobs yet to come.
//!
//! A job waits when every copy of its model is busy. So a copy is worth most when its model is in
//! demand, has few other copies, and sits on a GPU that has little else to do.

use super::forecast::{Forecast, Load, Model};

/// How far ahead a copy's worth is counted, in loads of its model. A choice that takes longer than
/// that to pay can as well be made later.
const HORIZON_LOADS: f64 = 8.0;
/// A job whose copies are all busy waits for the first to be free, or loads another if that is
/// quicker. On average it loses about this share of a load.
const BUSY_SHARE: f64 = 0.5;
/// How much of the near future a GPU's present task stands for.
const PRESENT_SHARE: f64 = 0.25;
/// The share of its time that a GPU is expected to give to models that it does not hold yet.
const STRAY_LOAD: f64 = 0.05;

impl Model<'_> {
    /// The share of a load that its next job should lose, with such copies.
    fn loss(copies: usize, log_all_busy: f64) -> f64 {
        match copies {
            0 => 1.0,
            _ => BUSY_SHARE * log_all_busy.min(0.0).exp(),
        }
    }

    /// The waiting spared by cutting each job's loss by this share of a load.
    fn spared(&self, share: f64) -> f64 {
        let jobs = self.rate * HORIZON_LOADS * self.reload_seconds;
        jobs * share * self.reload_seconds
    }

    /// What one more copy would be worth, on a GPU that is busy with this chance.
    pub fn worth_of_another(&self, log_busy: f64) -> f64 {
        let with = Self::loss(self.copies + 1, self.log_all_busy + log_busy);
        self.spared(Self::loss(self.copies, self.log_all_busy) - with)
    }
}

impl<'a> Forecast<'a> {
    /// From the GPU's share of the demand for its models, and from what it is doing now.
    pub fn chance_busy(&self, gpu: usize) -> f64 {
        let state = &self.gpus[gpu];
        let offered = state.held.iter().map(|&(id, _)| {
            let model = &self.models[id];
            let run = (self.learner).run_seconds(model.known, state.gpu.product, None);
            model.rate * run / model.copies as f64
        });
        let offered = offered.sum::<f64>() + STRAY_LOAD;
        let usual = offered / (1.0 + offered);
        if state.idle {
            usual
        } else {
            usual + (1.0 - usual) * PRESENT_SHARE
        }
    }

    /// The worth of a copy that the GPU holds.
    pub fn worth(&self, gpu: usize, model: usize) -> f64 {
        let model = &self.models[model];
        let without = Model::loss(
            model.copies - 1,
            model.log_all_busy - self.gpus[gpu].log_busy,
        );
        // A job that is already queued would certainly have to load a model's last copy again.
        let needed = model.copies == 1 && model.queued > 0;
        model.spared(without - Model::loss(model.copies, model.log_all_busy))
            + if needed { model.reload_seconds } else { 0.0 }
    }

    pub fn worth_of_all(&self, gpu: usize, models: &[usize]) -> f64 {
        models.iter().map(|&model| self.worth(gpu, model)).sum()
    }

    /// The least that evicting for one more model would cost.
    pub fn least_loss(&self, gpu: usize) -> f64 {
        let state = &self.gpus[gpu];
        let worths = state.held.iter().map(|&(model, _)| self.worth(gpu, model));
        let full = state.held.len() >= state.gpu.max_models;
        worths.reduce(f64::min).filter(|_| full).unwrap_or(0.0)
    }

    /// The waiting that occupying the GPU causes jobs for the other models that stay on it.
    pub fn blocking(&self, gpu: usize, seconds: f64, victims: &[usize], user: usize) -> f64 {
        let state = &self.gpus[gpu];
        let others = (state.held.iter()).filter(|(id, _)| *id != user && !victims.contains(id));
        let waits = others.map(|&(id, _)| {
            let model = &self.models[id];
            let others_busy = (model.log_all_busy - state.log_busy).min(0.0).exp();
            let wait = (seconds / 2.0).min(model.reload_seconds);
            model.rate * seconds * others_busy * wait
        });
        waits.sum::<f64>()
    }

    /// What must leave the GPU for the model to run there, least wanted first.
    pub fn victims(&self, gpu: usize, load: Load<'a>) -> Vec<usize> {
        let (state, incoming) = (&self.gpus[gpu], &self.models[load.model]);
        if state.is_warm(load) {
            return Vec::new();
        }
        if !state.serves(load) {
            return state.held.iter().map(|&(id, _)| id).collect();
        }
        let mut held: Vec<_> = (state.held.iter())
            .map(|&(id, bytes)| (self.worth(gpu, id), id, bytes))
            .collect();
        let old = self.overwritten(gpu, load);
        let stays = |id: usize| Some(id) != old;
        held.sort_by(|a, b| stays(a.1).cmp(&stays(b.1)).then(a.0.total_cmp(&b.0)));

        // Only a measured size evicts. If an unmeasured model needs more memory, the worker frees it.
        let footprint = incoming.known.and_then(|known| known.footprint);
        let footprint = footprint.map(|it| it.per_gpu(load.needs.profile.gpu_count()));
        let has_space = |kept: &[(f64, usize, u64)]| {
            let free = (kept.iter()).fold(state.gpu.usable_bytes(), |free, held| {
                free.saturating_sub(held.2)
            });
            kept.len() < state.gpu.max_models && footprint.is_none_or(|f| f.full_bytes() <= free)
        };
        let mut counts = usize::from(old.is_some())..held.len();
        let evicted = counts.find(|&evicted| has_space(&held[evicted..]));
        (held[..evicted.unwrap_or(held.len())]
            .iter()
            .map(|held| held.1))
        .collect()
    }
}
