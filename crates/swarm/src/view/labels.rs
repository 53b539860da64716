//! What a service can ask for by its labels, or get from the cluster's.

use selvedge_model::{Affinity, ClientIp, Family, Invalid, Locality, Subnet};

use crate::objects::{LABEL, Labels};

#[derive(Default)]
pub struct Wishes {
    pub preserves: bool,
    /// Where its ports are published. None for every address.
    pub addresses: Option<Vec<Subnet>>,
    pub affinity: Option<Affinity>,
    /// For its virtual addresses.
    pub inside: Locality,
    /// For its published ports.
    pub outside: Locality,
    /// Why each label that is ignored is.
    pub faults: Vec<String>,
}

impl Wishes {
    pub fn new(defaults: &Labels, own: &Labels) -> Self {
        let mut wishes = Self::default();
        for (name, value) in defaults.iter().chain(own) {
            if let Err(why) = wishes.set(name.strip_prefix(LABEL).unwrap_or(name), value.trim()) {
                wishes.faults.push(format!("label {name} is ignored: {why}"));
            }
        }
        wishes
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), Invalid> {
        let is = |word: &str| value.eq_ignore_ascii_case(word);
        let locality = || match (is("local"), is("cluster")) {
            (true, _) => Ok(Locality::Local),
            (_, true) => Ok(Locality::Cluster),
            _ => Err(Invalid(format!("{value:?} is neither local nor cluster"))),
        };
        match name {
            "client-ip" => self.preserves = value.parse::<ClientIp>()? == ClientIp::Preserve,
            "publish-address" if is("all") => self.addresses = None,
            "publish-address" => {
                self.addresses = Some(value.split(',').map(range).collect::<Result<_, _>>()?)
            }
            "affinity" if is("none") => self.affinity = None,
            "affinity" => self.affinity = Some(value.parse()?),
            "inside" => self.inside = locality()?,
            "outside" => self.outside = locality()?,
            _ => {
                return Err(Invalid(
                    "the labels are client-ip, publish-address, affinity, inside and outside".into(),
                ));
            }
        }
        Ok(())
    }
}

fn range(text: &str) -> Result<Subnet, Invalid> {
    let range: Subnet = text.trim().parse()?;
    (range.family() == Family::V4)
        .then_some(range)
        .ok_or_else(|| Invalid("Swarm's tasks are published only on IPv4".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_overrides_the_cluster_and_a_bad_label_spoils_no_other() {
        let labels = |pairs: &[(&str, &str)]| {
            pairs.iter().map(|(name, value)| (format!("{LABEL}{name}"), (*value).into())).collect()
        };
        let defaults = labels(&[("client-ip", "preserve"), ("affinity", "1h"), ("outside", "local")]);
        let wishes =
            Wishes::new(&defaults, &labels(&[("affinity", "None"), ("outside", "near"), ("clientip", "x")]));
        assert!(wishes.preserves && wishes.affinity.is_none() && wishes.outside == Locality::Local);
        assert_eq!(wishes.faults.len(), 2);
    }
}
