//! Reads the [`Ruleset`] from the kernel.

mod extensions;
mod ipsets;
mod legacy;
mod nftables;
mod registers;

use anyhow::{Context, Result, bail};
use selvedge_model::Family;
use selvedge_netlink::{
    nftables::{Chain, Hook, Ip, Nftables, dump},
    route::Routing,
    xtables::LegacyTable,
};

use self::ipsets::IpSetCache;
use crate::{Ruleset, Table};

/// The name prefix of Selvedge's own tables. A number follows it.
const OWN_TABLE_PREFIX: &str = "selvedge_";
/// The iptables-legacy tables that can drop a packet.
const LEGACY_TABLES: [&str; 4] = ["raw", "mangle", "filter", "security"];
const FAMILIES: [(Family, Ip); 2] = [(Family::V4, Ip::V4), (Family::V6, Ip::V6)];
const MAX_READ_ATTEMPTS: usize = 6;

/// Reads the rules of one network namespace: that of the thread which opens and uses the reader.
pub struct Reader {
    nftables: Nftables,
    references: References,
    /// Whether [`read`](Self::read) includes the [`Ruleset::source_nat_tables`].
    pub reads_source_nat: bool,
}

/// Resolves what rules refer to outside their table: interface indexes and IP sets.
struct References {
    routing: Routing,
    ipsets: IpSetCache,
    /// See [`Reader::is_volatile`].
    is_volatile: bool,
}

/// A cheap fingerprint of part of the rules. If two summaries differ, the rules have changed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary {
    legacy_tables: Vec<Vec<u8>>,
    ipset_sizes: Vec<Option<u32>>,
    chains: Vec<Chain>,
    rule_handles: Vec<Vec<u64>>,
}

impl Reader {
    pub fn open() -> Result<Self> {
        let references =
            References { routing: Routing::open()?, ipsets: IpSetCache::default(), is_volatile: false };
        Ok(Self { nftables: Nftables::open()?, references, reads_source_nat: false })
    }

    /// Leaves out Selvedge's own tables, and those that cannot drop a packet.
    pub fn read(&mut self) -> Result<Ruleset> {
        self.read_where(|_, _| true)
    }

    /// Reads only the tables that filter forwarded packets of one family.
    pub fn read_forwarding(&mut self, family: Family) -> Result<Ruleset> {
        self.read_where(|table_family, hook| table_family == family && hook == Hook::Forward)
    }

    /// Whether the rules that were last read can change without an nftables transaction. That is true of
    /// iptables-legacy, IP sets, dynamic sets and sets with timeouts, and matches on an interface index.
    pub fn is_volatile(&self) -> bool {
        self.references.is_volatile
    }

    /// The nftables generation, which counts the transactions of all programs.
    pub fn generation(&mut self) -> Result<u32> {
        Ok(self.nftables.generation()?)
    }

    /// Summarises iptables-legacy and the IP sets that were last read. The kernel sends no notification when these
    /// change.
    pub fn summary(&mut self) -> Result<Summary> {
        let mut summary = Summary { ipset_sizes: self.references.ipsets.sizes(), ..Summary::default() };
        for (_, ip) in FAMILIES {
            let is_read = |name: &&String| {
                LEGACY_TABLES.contains(&name.as_str()) || self.reads_source_nat && *name == "nat"
            };
            for name in LegacyTable::names(ip)?.iter().filter(is_read) {
                summary.legacy_tables.push(LegacyTable::summary(ip, name)?);
            }
        }
        Ok(summary)
    }

    /// Summarises the rules that [`read_forwarding`](Self::read_forwarding) returns, without their sets.
    pub fn forwarding_summary(&mut self, family: Family) -> Result<Summary> {
        let mut summary = Summary { ipset_sizes: Vec::new(), ..self.summary()? };
        for (table, chains, _) in
            self.tables(&|table_family, hook| table_family == family && hook == Hook::Forward)?
        {
            summary.rule_handles.push(self.nftables.rule_handles(&table)?);
            summary.chains.extend(chains);
        }
        Ok(summary)
    }

    fn read_where(&mut self, is_wanted: impl Fn(Family, Hook) -> bool) -> Result<Ruleset> {
        let mut last = None;
        for _ in 0..MAX_READ_ATTEMPTS {
            let before = self.generation()?;
            let read = self.read_once(&is_wanted);
            // Selvedge's own updates also advance the generation, and may never pause for long enough. So two identical
            // reads in a row are accepted too.
            if self.generation()? == before || read.as_ref().is_ok_and(|read| Some(read) == last.as_ref()) {
                return read;
            }
            last = read.ok();
        }
        bail!("its rules kept changing while they were read")
    }

    fn read_once(&mut self, is_wanted: &dyn Fn(Family, Hook) -> bool) -> Result<Ruleset> {
        self.references.is_volatile = false;
        self.references.ipsets.clear();
        let mut ruleset = Ruleset::default();
        for (table, chains, families) in self.tables(is_wanted)? {
            let read = nftables::read(&mut self.nftables, &table, &chains, &families, &mut self.references);
            ruleset.tables.extend(
                read.with_context(|| format!("cannot read table {} {:?}", table.family, table.name))?,
            );
        }
        if is_wanted(Family::V4, Hook::Prerouting) {
            ruleset.ingress_tables = self.read_ingress_tables()?;
        }
        if self.reads_source_nat {
            ruleset.source_nat_tables =
                self.read_source_nat_tables().context("cannot read its source NAT")?;
        }
        for (family, ip) in FAMILIES {
            for name in LEGACY_TABLES {
                let table = LegacyTable::read(ip, name).context("cannot read iptables-legacy")?;
                if let Some(table) =
                    table.filter(|table| table.hooks().any(|(hook, _)| is_wanted(family, hook)))
                {
                    self.references.is_volatile = true;
                    ruleset.tables.push(legacy::translate(
                        &table,
                        name,
                        |_| true,
                        family,
                        &mut self.references,
                    )?);
                }
            }
        }
        Ok(ruleset)
    }

    /// The rest of such a table can be huge, as kube-proxy's is.
    fn read_source_nat_tables(&mut self) -> Result<Vec<Table>> {
        let mut tables = Vec::new();
        let mut bases = self.nftables.chains()?;
        bases.retain(|chain| chain.is_nat && chain.hook == Some(Hook::Postrouting));
        for table in self.others_tables()? {
            let bases = Vec::from_iter(bases.iter().filter(|chain| is_in(chain, &table)).cloned());
            if !bases.is_empty() {
                let families = Vec::from_iter(families_of(&table));
                tables.extend(nftables::read_reachable(
                    &mut self.nftables,
                    &table,
                    &bases,
                    &families,
                    &mut self.references,
                )?);
            }
        }
        for (family, ip) in FAMILIES {
            if let Some(table) = LegacyTable::read(ip, "nat")? {
                self.references.is_volatile = true;
                let is_wanted = |hook| hook == Hook::Postrouting;
                tables.push(legacy::translate(&table, "nat", is_wanted, family, &mut self.references)?);
            }
        }
        Ok(tables)
    }

    fn others_tables(&mut self) -> Result<Vec<dump::Table>> {
        let is_own =
            |name: &str| name.strip_prefix(OWN_TABLE_PREFIX).is_some_and(|rest| rest.parse::<u64>().is_ok());
        let mut tables = self.nftables.dump_tables().context("cannot list the nftables tables")?;
        tables.retain(|table| !table.is_dormant && (table.family != "inet" || !is_own(&table.name)));
        Ok(tables)
    }

    fn read_ingress_tables(&mut self) -> Result<Vec<Table>> {
        let mut tables = Vec::new();
        let all_chains = self.nftables.chains()?;
        for table in self.nftables.dump_tables()?.into_iter().filter(|table| !table.is_dormant) {
            let in_table = all_chains.iter().filter(|chain| is_in(chain, &table));
            let moved = |chain: &Chain| Chain {
                hook: chain.is_at_ingress.then_some(Hook::Prerouting),
                ..chain.clone()
            };
            let chains = Vec::from_iter(in_table.map(moved));
            if chains.iter().any(|chain| chain.is_at_ingress) {
                let families = FAMILIES.map(|(family, _)| family);
                tables.extend(nftables::read(
                    &mut self.nftables,
                    &table,
                    &chains,
                    &families,
                    &mut self.references,
                )?);
            }
        }
        Ok(tables)
    }

    /// The wanted nftables tables, each with its chains and the families for which it is wanted.
    fn tables(&mut self, is_wanted: &dyn Fn(Family, Hook) -> bool) -> Result<Vec<WantedTable>> {
        let tables = self.others_tables()?;
        let all_chains = if tables.is_empty() { Vec::new() } else { self.nftables.chains()? };
        let mut wanted = Vec::new();
        for table in tables {
            let chains = Vec::from_iter(all_chains.iter().filter(|chain| is_in(chain, &table)).cloned());
            let hooks = || chains.iter().filter(|chain| !chain.is_nat).filter_map(|chain| chain.hook);
            let families = Vec::from_iter(
                families_of(&table).filter(|&family| hooks().any(|hook| is_wanted(family, hook))),
            );
            if !families.is_empty() {
                wanted.push((table, chains, families));
            }
        }
        Ok(wanted)
    }
}

fn is_in(chain: &Chain, table: &dump::Table) -> bool {
    chain.family == table.family && chain.table == table.name
}

fn families_of(table: &dump::Table) -> impl Iterator<Item = Family> {
    let families = [(Family::V4, "ip"), (Family::V6, "ip6")].into_iter();
    families.filter(|(_, word)| ["inet", word].contains(&table.family)).map(|(family, _)| family)
}

type WantedTable = (dump::Table, Vec<Chain>, Vec<Family>);

impl References {
    /// None if no interface has the index.
    fn interface_at(&mut self, index: u32) -> Option<String> {
        const LOOPBACK: u32 = 1;
        self.is_volatile |= index != LOOPBACK;
        self.routing.link_at(index).ok().map(|link| link.name)
    }
}
