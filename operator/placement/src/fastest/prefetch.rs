//! Prefetching: an idle GPU swaps in a model when the copy is worth more than what it evicts and
//! the waits that the load itself may cause. Only plain workers do, since a model that needs a
//! Secret or a claim is not for just any worker of its namespace.

use foldhash::HashMap;
use warmset_core::Profile;

use super::Forecast;
use crate::Prefetch;
use crate::fleet::Fleet;

/// How many of a namespace's most wanted models are weighed, and how many loads a pass starts.
const MAX_CONTENDERS: usize = 8;
/// How many of a namespace's idle GPUs are weighed: those with the least to lose.
const MAX_HOSTS: usize = 16;
/// A load must save this share of its own time, or two models of like worth could swap for ever.
const MARGIN: f64 = 0.1;
/// What is evicted counts this much more. Of many estimates the lowest is likely to be too low.
const INCUMBENCY: f64 = 1.5;
/// A stand-in for the GPU that a copy would go to, to rank models before one is chosen.
const TYPICAL_LOG_BUSY: f64 = -1.0;

impl<'a> Forecast<'a> {
    pub fn prefetches(mut self, fleet: &Fleet<'a>) -> Vec<Prefetch<'a>> {
        self.catch_up(fleet);
        self.shelves = None;
        let mut hosts: HashMap<&str, Vec<(f64, usize)>> = HashMap::default();
        for (gpu, card) in self.cards.iter().enumerate() {
            let untainted = self.snapshot.nodes[card.gpu.node].taints.is_empty();
            if let Some((namespace, profile)) = card.tenant
                && (card.idle && card.in_service && untainted && profile.is_plain())
            {
                hosts
                    .entry(namespace)
                    .or_default()
                    .push((self.least_loss(gpu), gpu));
            }
        }

        let mut wanted = Vec::new();
        for (namespace, key, known) in self.learner.all() {
            if known.loadable().is_some() && hosts.contains_key(namespace) {
                let id = self.model_id((namespace, Profile::PLAIN), key);
                let model = &self.models[id];
                let worth = model.worth_of_another(TYPICAL_LOG_BUSY);
                if worth > MARGIN * model.reload_seconds {
                    wanted.push((worth, namespace, key, id));
                }
            }
        }
        wanted.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));
        for gpus in hosts.values_mut() {
            gpus.sort_by(|a, b| a.0.total_cmp(&b.0));
            gpus.truncate(MAX_HOSTS);
        }

        let mut weighed: HashMap<&str, usize> = HashMap::default();
        let mut loads = Vec::new();
        for (_, namespace, _, model) in wanted {
            let count = weighed.entry(namespace).or_default();
            *count += 1;
            if *count > MAX_CONTENDERS {
                continue;
            }
            let best = (hosts[namespace].iter())
                .filter_map(|&(_, gpu)| self.prefetch(gpu, model))
                .reduce(|best, load| {
                    if load.saves_seconds > best.saves_seconds {
                        load
                    } else {
                        best
                    }
                });
            if let Some(load) = best {
                self.book(load.gpu, model, 0);
                loads.push(load);
            }
        }
        loads
    }

    /// The least that making room for one more model would cost.
    pub(super) fn least_loss(&self, gpu: usize) -> f64 {
        let card = &self.cards[gpu];
        let worths = card.held.iter().map(|&(model, _)| self.worth(gpu, model));
        let full = card.held.len() >= card.gpu.max_models;
        worths.reduce(f64::min).filter(|_| full).unwrap_or(0.0)
    }

    /// The load, if it can be done and pays.
    fn prefetch(&self, gpu: usize, id: usize) -> Option<Prefetch<'a>> {
        let (card, model) = (&self.cards[gpu], &self.models[id]);
        let known = model.known?;
        let fits = known.footprint?.fits(card.gpu.usable_bytes());
        if !card.idle || card.holds(id) || !fits {
            return None;
        }
        let (load_seconds, _) = self.seconds_for(gpu, id, 0);
        let victims = self.victims(gpu, id);
        let saves_seconds = model.worth_of_another(card.log_busy)
            - self.worth_of_all(gpu, &victims) * INCUMBENCY
            - self.blocking(gpu, load_seconds, &victims, id);
        let uri = known.loadable()?;
        (saves_seconds > MARGIN * model.reload_seconds).then(|| Prefetch {
            gpu,
            namespace: model.tenant.0,
            model: uri,
            evict: self.keys(&victims),
            saves_seconds,
        })
    }
}
