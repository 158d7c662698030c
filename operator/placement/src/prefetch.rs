//! Which models idle workers load before any job asks for them.
//!
//! An idle GPU swaps in a model when the copy is worth more than what it evicts and the waits that
//! the load itself may cause. Only models that need no Secret, service account, runtime or PVC are
//! prefetched, by workers that could run a job with no such needs.

use foldhash::HashMap;

use crate::fleet::{Fleet, Slot};
use crate::plan::Prefetch;
use crate::score::{Fastest, Forecast, Load};
use crate::snapshot::{IdleState, Tenant};

/// How many of a namespace's most wanted models are weighed, and how many loads a cycle starts.
const MAX_CONTENDERS: usize = 8;
/// How many of a namespace's idle GPUs are weighed: those with the least to lose.
const MAX_HOSTS: usize = 16;
/// A load must save this share of its own time, or two models of like worth could swap for ever.
const MARGIN: f64 = 0.1;
/// What is evicted counts this much more. Of many estimates the lowest is likely to be too low.
const INCUMBENCY: f64 = 1.5;
/// A stand-in for the GPU that a copy would go to, to rank models before one is chosen.
const TYPICAL_LOG_BUSY: f64 = -1.0;

pub fn choose<'a>(fleet: &Fleet<'a>, mut fastest: Fastest<'a>) -> Vec<Prefetch<'a>> {
    if !fleet.learner.expects_jobs(fleet.now) || !fleet.slots.iter().any(Slot::is_idle) {
        return Vec::new();
    }
    let forecast = fastest.forecast(fleet);
    let hosts = hosts(fleet, forecast);
    let mut wanted = Vec::new();
    for (namespace, key, known) in fleet.learner.all() {
        if known.loadable().is_some()
            && hosts.contains_key(namespace)
            && !(fleet.snapshot.oom_models).contains(&(namespace, key.as_str()))
        {
            let load = forecast.load(Tenant::plain(namespace), key);
            let model = &forecast.models[load.model];
            let worth = model.worth_of_another(TYPICAL_LOG_BUSY);
            if worth > MARGIN * model.reload_seconds {
                wanted.push((worth, namespace, key, load));
            }
        }
    }
    wanted.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));

    let mut weighed: HashMap<&str, usize> = HashMap::default();
    let mut prefetches = Vec::new();
    for (_, namespace, _, load) in wanted {
        let count = weighed.entry(namespace).or_default();
        *count += 1;
        let best = (hosts[namespace]
            .iter()
            .take_while(|_| *count <= MAX_CONTENDERS))
        .filter_map(|&(_, gpu)| weigh(forecast, gpu, load))
        .min_by(|a, b| b.saves_seconds.total_cmp(&a.saves_seconds));
        if let Some(prefetch) = best {
            forecast.book(prefetch.gpu, load, 0);
            prefetches.push(prefetch);
        }
    }
    prefetches
}

/// Each namespace's GPUs that could prefetch, with what each has to lose, the least first.
fn hosts<'a>(fleet: &Fleet<'a>, forecast: &Forecast<'a>) -> HashMap<&'a str, Vec<(f64, usize)>> {
    let mut hosts: HashMap<_, Vec<_>> = HashMap::default();
    for (gpu, (slot, state)) in fleet.slots.iter().zip(&forecast.gpus).enumerate() {
        if let Some(namespace) = slot.namespace()
            && (state.idle && state.in_service && slot.is_unchanged() && !slot.is_reserved)
            && slot.gpu.idle_state == IdleState::Ready
            && slot.gpu.serves(Tenant::plain(namespace))
            && fleet.snapshot.nodes[slot.gpu.node].taints.is_empty()
        {
            (hosts.entry(namespace).or_default()).push((forecast.least_loss(gpu), gpu));
        }
    }
    for gpus in hosts.values_mut() {
        gpus.sort_by(|a, b| a.0.total_cmp(&b.0));
        gpus.truncate(MAX_HOSTS);
    }
    hosts
}

/// The prefetch, if it can be done and pays.
fn weigh<'a>(forecast: &Forecast<'a>, gpu: usize, load: Load<'a>) -> Option<Prefetch<'a>> {
    let (state, model) = (&forecast.gpus[gpu], &forecast.models[load.model]);
    let known = model.known?;
    let fits = known.footprint?.fits(state.gpu.usable_bytes());
    if !state.idle || state.holds(load.model) || !fits {
        return None;
    }
    let (load_seconds, _) = forecast.seconds_for(gpu, load, 0);
    let victims = forecast.victims(gpu, load);
    let saves_seconds = model.worth_of_another(state.log_busy)
        - forecast.worth_of_all(gpu, &victims) * INCUMBENCY
        - forecast.blocking(gpu, load_seconds, &victims, load.model);
    let variant = known.loadable()?;
    (saves_seconds > MARGIN * model.reload_seconds).then(|| Prefetch {
        gpu,
        namespace: load.needs.namespace,
        model: variant,
        evict: forecast.keys(&victims),
        saves_seconds,
    })
}
