//! Where a job's claims can be mounted.

use crate::Node;

/// The default reaches every GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Volumes<'a> {
    /// One for each volume that only some nodes reach.
    pub affinities: Vec<&'a NodeAffinity>,
    /// The nodes that have its `ReadWriteOnce` claims mounted. With two, no node will do.
    pub nodes: Vec<&'a str>,
    /// The GPUs whose workers have its `ReadWriteOncePod` claims mounted, likewise.
    pub gpus: Vec<&'a str>,
}

/// A volume's `nodeAffinity`. A node must meet all the requirements of any one term.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct NodeAffinity {
    pub terms: Vec<Vec<Requirement>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Requirement {
    /// With none, the requirement is on the node's name.
    pub label: Option<String>,
    pub operator: String,
    pub values: Vec<String>,
}

impl Volumes<'_> {
    pub(crate) fn reach_node(&self, node: &Node) -> bool {
        self.nodes.iter().all(|&name| name == node.name)
            && self.affinities.iter().all(|affinity| affinity.admits(node))
    }

    pub(crate) fn reach_gpu(&self, gpu: &str) -> bool {
        self.gpus.iter().all(|&name| name == gpu)
    }
}

impl NodeAffinity {
    fn admits(&self, node: &Node) -> bool {
        // As in kube-scheduler, an empty term matches no node.
        let is_met = |term: &Vec<Requirement>| {
            !term.is_empty() && term.iter().all(|requirement| requirement.is_met_by(node))
        };
        self.terms.iter().any(is_met)
    }
}

impl Requirement {
    fn is_met_by(&self, node: &Node) -> bool {
        let value = match &self.label {
            Some(key) => node.labels.and_then(|all| all.get(key)).map(String::as_str),
            None => Some(node.name),
        };
        let is_listed = value.is_some_and(|value| self.values.iter().any(|v| v == value));
        let numbers = || {
            let bound = self.values.first()?.parse::<i64>().ok()?;
            Some((value?.parse::<i64>().ok()?, bound))
        };
        match self.operator.as_str() {
            "In" => is_listed,
            "NotIn" => !is_listed,
            "Exists" => value.is_some(),
            "DoesNotExist" => value.is_none(),
            "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
            "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::NodeState;

    #[test]
    fn each_operator_means_what_it_does_to_kubernetes() {
        let labels = BTreeMap::from([("rack".to_owned(), "7".to_owned())]);
        let node = Node {
            name: "a",
            state: NodeState::Ready,
            room: 1,
            labels: Some(&labels),
            taints: Vec::new(),
        };
        for (label, operator, value, is_met) in [
            (Some("rack"), "In", "7", true),
            (Some("zone"), "In", "7", false),
            (Some("rack"), "NotIn", "7", false),
            (Some("zone"), "NotIn", "7", true),
            (Some("rack"), "Exists", "", true),
            (Some("rack"), "DoesNotExist", "", false),
            (Some("rack"), "Gt", "6", true),
            (Some("rack"), "Lt", "7", false),
            (Some("zone"), "Lt", "8", false),
            (None, "In", "a", true),
            (None, "In", "b", false),
        ] {
            let requirement = Requirement {
                label: label.map(str::to_owned),
                operator: operator.to_owned(),
                values: vec![value.to_owned()],
            };
            let terms = vec![Vec::new(), vec![requirement]];
            let admits = NodeAffinity { terms }.admits(&node);
            assert_eq!(admits, is_met, "{label:?} {operator} {value}");
        }
    }
}
