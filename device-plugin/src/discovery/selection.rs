//! Leaves out the GPUs that an admin excludes, and those that conflict with NVIDIA's device plugin.
//!
//! Neither plugin can see what the other has allocated. So on a node that lists one of NVIDIA's
//! resources, only the GPUs that an admin has included are offered. A count of zero is still a
//! conflict, because kubelet shows zero after each restart until that plugin has registered again.

use k8s_openapi::api::core::v1::Node;

use super::inventory::Inventory;
use crate::nvml::Card;

/// These prefixes also match time-sliced GPUs and MIG instances.
const RESOURCE_PREFIXES: [&str; 2] = ["nvidia.com/gpu", "nvidia.com/mig-"];

fn parse_gpu_name(text: &str) -> Result<String, &'static str> {
    let is_valid = text.starts_with("GPU-") || text.parse::<u32>().is_ok();
    (is_valid.then(|| text.to_owned()))
        .ok_or("name a GPU by its UUID or its index, as `discover` prints them")
}

fn is_among(card: &Card, names: &[String]) -> bool {
    (names.iter()).any(|it| it.parse() == Ok(card.index) || it.eq_ignore_ascii_case(&card.uuid))
}

/// The resource under which another device plugin offers the node's GPUs.
pub fn conflicting_resource(node: &Node) -> Option<String> {
    let capacity = node.status.as_ref()?.capacity.as_ref()?;
    let conflicts = |name: &&String| RESOURCE_PREFIXES.iter().any(|it| name.starts_with(it));
    capacity.keys().find(conflicts).cloned()
}

#[derive(clap::Args)]
pub struct Selection {
    /// The GPUs to offer if the node also lists nvidia.com/gpu, by UUID or index, separated by commas.
    #[arg(long, value_delimiter = ',', value_parser = parse_gpu_name)]
    include: Vec<String>,
    /// The GPUs never to offer, by UUID or index, separated by commas.
    #[arg(long, value_delimiter = ',', value_parser = parse_gpu_name)]
    exclude: Vec<String>,
    #[arg(skip)]
    last_warning: Option<String>,
}

impl Selection {
    /// Marks the GPUs that may not be offered as unused, given the node's [`conflicting_resource`].
    /// Returns a warning if the conflict withholds any, unless the last call had the same warning.
    pub fn apply(&mut self, inventory: &mut Inventory, conflict: Option<&str>) -> Option<String> {
        let last_warning = self.last_warning.take();
        let found = inventory.cards().count();
        inventory.offer_only(|card| !is_among(card, &self.exclude));
        let (resource, wanted) = (conflict?, inventory.cards().count());
        inventory.offer_only(|card| is_among(card, &self.include));
        let withheld = wanted - inventory.cards().count();
        let warning = format!(
            "{withheld} of the node's {found} GPUs are not offered: the node also lists {resource}, \
             so two pods could get one card. In the chart's devices.include, name the GPUs that the \
             other device plugin leaves alone. If that plugin has gone for good, remove {resource} \
             from the Node's status.capacity"
        );
        self.last_warning = (withheld > 0).then_some(warning);
        (self.last_warning.clone()).filter(|_| self.last_warning != last_warning)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::discovery::inventory::Occupant;
    use crate::fixtures::{card, inventory};

    const CONFLICT: Option<&str> = Some("nvidia.com/gpu");

    fn selection(include: &[&str], exclude: &[&str]) -> Selection {
        let parse = |names: &[&str]| {
            names
                .iter()
                .map(|name| parse_gpu_name(name).unwrap())
                .collect()
        };
        Selection {
            include: parse(include),
            exclude: parse(exclude),
            last_warning: None,
        }
    }

    /// Selects among three GPUs whose slots differ from their indices. Returns the offered slots.
    fn offer(selection: &mut Selection, conflict: Option<&str>) -> (Vec<u32>, Option<String>) {
        let cards = [(2, "GPU-a"), (0, "GPU-b"), (1, "GPU-c")].map(|(index, uuid)| Card {
            index,
            ..card(uuid)
        });
        let mut inventory = inventory(cards);
        let warning = selection.apply(&mut inventory, conflict);
        // A GPU that was marked missing would keep its Gpu object, as Unhealthy.
        assert!((0..3).all(|slot| !matches!(inventory.occupant(slot), Occupant::Missing(_))));
        (inventory.occupied_slots().collect(), warning)
    }

    #[test]
    fn any_of_nvidias_gpu_resources_is_a_conflict_even_at_zero() {
        for (resource, count, conflicts) in [
            ("nvidia.com/gpu", "8", true),
            ("nvidia.com/gpu", "0", true),
            ("nvidia.com/gpu.shared", "32", true),
            ("nvidia.com/mig-1g.10gb", "7", true),
            ("nvidia.com/hostdev", "2", false),
            ("warmset.dev/gpu-0", "1", false),
        ] {
            let node = json!({"status": {"capacity": {"cpu": "2", resource: count}}});
            let found = conflicting_resource(&serde_json::from_value(node).unwrap());
            assert_eq!(found.as_deref(), conflicts.then_some(resource));
        }
    }

    #[test]
    fn in_a_conflict_only_the_included_gpus_are_ever_offered() {
        for (names, expected) in [
            (&[][..], &[][..]),
            (&["GPU-B"], &[1]),
            (&["2", "GPU-c", "GPU-of-another-node", "9"], &[0, 2]),
        ] {
            let (slots, _) = offer(&mut selection(names, &[]), CONFLICT);
            assert_eq!(slots, expected, "{names:?}");
        }
        for mistake in ["", "all", "-1", "node-a.0"] {
            assert!(parse_gpu_name(mistake).is_err(), "{mistake}");
        }
    }

    #[test]
    fn an_excluded_gpu_is_never_offered_and_is_no_cause_for_a_warning() {
        for conflict in [None, CONFLICT] {
            let mut selection = selection(&["0", "2"], &["2", "GPU-c"]);
            assert_eq!(offer(&mut selection, conflict), (vec![1], None));
        }
    }

    #[test]
    fn a_conflict_gives_one_warning_each_time_that_it_appears() {
        let mut selection = selection(&["0"], &[]);
        for _ in 0..2 {
            assert_eq!(offer(&mut selection, None), (vec![0, 1, 2], None));
            let (slots, warning) = offer(&mut selection, CONFLICT);
            assert_eq!(slots, [1]);
            assert!(warning.unwrap().starts_with("2 of the node's 3 GPUs"));
            assert_eq!(offer(&mut selection, CONFLICT), (vec![1], None));
        }
    }
}
