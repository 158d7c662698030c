//! Where each model has lately run out of GPU memory, and which models cool down for it.
//!
//! An OOM is a strike against one GPU for one namespace's model at one footprint. It stands until
//! that model succeeds there, a cooldown ends, or ten minutes pass. Strikes on two GPUs start the
//! cooldown. The device plugins store the OOMs in their `Gpu`s, so a restart finds them again.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use warmset_core::ModelKey;
use warmset_core::health::OOM_LIFETIME;
use warmset_crds::Oom;

use super::table::Table;
use crate::meta::Id;

/// By namespace and model, and then by the footprint's bytes.
#[derive(Default)]
pub struct RecentOoms(Table<BTreeMap<u64, Record>>);

/// Oldest first.
#[derive(Default)]
struct Record(Vec<Strike>);

struct Strike {
    gpu: String,
    at: Timestamp,
}

/// What the recent out-of-memory errors mean for one job.
#[derive(Default)]
pub struct Standing<'a> {
    pub struck: Vec<&'a str>,
    pub cooldown: Option<Cooldown<'a>>,
    /// When a strike next lapses.
    pub changes_at: Option<Timestamp>,
}

#[derive(Clone, Copy)]
pub struct Cooldown<'a> {
    pub gpus: [&'a str; 2],
    pub end: Timestamp,
}

impl RecentOoms {
    /// Takes in a change to one GPU's list.
    pub fn replace(&mut self, gpu: &str, old: &[Oom], new: &[Oom], now: Timestamp) {
        fn key(oom: &Oom) -> (&str, &ModelKey, u64) {
            (&oom.namespace, &oom.model, oom.footprint_bytes)
        }
        for gone in (old.iter()).filter(|old| new.iter().all(|new| key(new) != key(old))) {
            // A strike that has only expired does not cut its cooldown short.
            (self.record(gone).0).retain(|strike| strike.gpu != gpu || strike.end() <= now);
        }
        for oom in new.iter().filter(|oom| !old.contains(oom)) {
            let Record(strikes) = self.record(oom);
            strikes.push(Strike {
                gpu: gpu.to_owned(),
                // A node's clock may be ahead.
                at: oom.time.0.min(now),
            });
            strikes.sort_by_key(|strike| strike.at);
        }
    }

    fn record(&mut self, oom: &Oom) -> &mut Record {
        let records = self.0.get_or_default((&oom.namespace, oom.model.as_str()));
        records.entry(oom.footprint_bytes).or_default()
    }

    /// Call it before [`Self::of`].
    pub fn forget_old(&mut self, cooldown: Duration, now: Timestamp) {
        self.0.retain(|records| {
            records.retain(|_, record| {
                record.forget_old(cooldown, now);
                !record.0.is_empty()
            });
            !records.is_empty()
        });
    }

    /// The namespace and the key of each model that has a strike.
    pub fn models(&self) -> impl Iterator<Item = Id<'_>> {
        self.0.ids()
    }

    /// An unknown footprint, of the job or of a strike, matches any other.
    pub fn of(
        &self,
        namespace: &str,
        model: &ModelKey,
        footprint_bytes: impl FnOnce() -> Option<u64>,
        cooldown: Duration,
    ) -> Standing<'_> {
        let mut standing = Standing::default();
        let Some(records) = self.0.get((namespace, model.as_str())) else {
            return standing;
        };
        let own = footprint_bytes();
        let applies = |&(&bytes, _): &(&u64, _)| bytes == 0 || own.is_none_or(|own| own == bytes);
        for (_, record) in records.iter().filter(applies) {
            let both = standing
                .cooldown
                .into_iter()
                .chain(record.cooldown(cooldown));
            standing.cooldown = both.max_by_key(|cooldown| cooldown.end);
            (standing.struck).extend(record.0.iter().map(|strike| strike.gpu.as_str()));
            let ends = record.0.iter().map(Strike::end);
            standing.changes_at = ends.chain(standing.changes_at).min();
        }
        standing
    }
}

impl Strike {
    fn end(&self) -> Timestamp {
        self.at + OOM_LIFETIME
    }
}

impl Record {
    /// The first cooldown that these strikes start. A strike during it does not make it longer.
    fn cooldown(&self, length: Duration) -> Option<Cooldown<'_>> {
        self.0.windows(2).find_map(|pair| {
            let (first, second) = (&pair[0], &pair[1]);
            (first.gpu != second.gpu && second.at < first.end()).then(|| Cooldown {
                gpus: [&first.gpu, &second.gpu],
                end: second.at + length,
            })
        })
    }

    fn forget_old(&mut self, length: Duration, now: Timestamp) {
        while let Some(Cooldown { end, .. }) = self.cooldown(length) {
            if now < end {
                return;
            }
            self.0.retain(|strike| strike.at > end);
        }
        self.0.retain(|strike| now < strike.end());
    }
}
