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
use crate::Ruleset;

/// How the names of Selvedge's own tables begin. A number follows.
const OWN_TABLES: &str = "selvedge_";
/// Of iptables-legacy. `nat` drops nothing, and can be huge.
const LEGACY_TABLES: [&str; 4] = ["raw", "mangle", "filter", "security"];
const FAMILIES: [(Family, Ip); 2] = [(Family::V4, Ip::V4), (Family::V6, Ip::V6)];
const ATTEMPTS: usize = 6;

/// It belongs to the network namespace of the thread that opens and uses it.
pub struct Reader {
    nftables: Nftables,
    references: References,
}

/// What rules refer to outside their table.
struct References {
    routing: Routing,
    ipsets: IpSetCache,
    /// See [`Reader::is_volatile`].
    is_volatile: bool,
}

/// A cheap stand-in for a part of the rules. If two differ, the rules do.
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
        Ok(Self { nftables: Nftables::open()?, references })
    }

    /// Leaves out Selvedge's own tables, and those that cannot drop a packet.
    pub fn read(&mut self) -> Result<Ruleset> {
        self.read_where(|_, _| true)
    }

    /// Reads only the tables that filter forwarded packets of one family.
    pub fn read_forwarding(&mut self, family: Family) -> Result<Ruleset> {
        self.read_where(|its_family, hook| its_family == family && hook == Hook::Forward)
    }

    /// Whether the rules that were last read can change without an nftables transaction. Those of iptables-legacy
    /// can, and so can IP sets, sets that packets or timeouts change, and the interface that an index stands for.
    pub fn is_volatile(&self) -> bool {
        self.references.is_volatile
    }

    /// It counts the nftables transactions of all programs.
    pub fn generation(&mut self) -> Result<u32> {
        Ok(self.nftables.generation()?)
    }

    /// Of iptables-legacy, and of the IP sets that were last read. The kernel announces no change to these.
    pub fn summary(&mut self) -> Result<Summary> {
        let mut summary = Summary { ipset_sizes: self.references.ipsets.sizes(), ..Summary::default() };
        for (_, ip) in FAMILIES {
            for name in LegacyTable::names(ip)?.iter().filter(|name| LEGACY_TABLES.contains(&name.as_str())) {
                summary.legacy_tables.push(LegacyTable::summary(ip, name)?);
            }
        }
        Ok(summary)
    }

    /// Of the rules that [`read_forwarding`](Self::read_forwarding) returns, without their sets.
    pub fn forwarding_summary(&mut self, family: Family) -> Result<Summary> {
        let mut summary = Summary { ipset_sizes: Vec::new(), ..self.summary()? };
        for (table, chains, _) in
            self.tables(&|its_family, hook| its_family == family && hook == Hook::Forward)?
        {
            summary.rule_handles.push(self.nftables.rule_handles(&table)?);
            summary.chains.extend(chains);
        }
        Ok(summary)
    }

    fn read_where(&mut self, is_wanted: impl Fn(Family, Hook) -> bool) -> Result<Ruleset> {
        let mut last = None;
        for _ in 0..ATTEMPTS {
            let (before, read) = (self.generation()?, self.read_once(&is_wanted));
            // Selvedge's own updates count as transactions too, and may never pause for long enough.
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
        for (family, ip) in FAMILIES {
            for name in LEGACY_TABLES {
                let table = LegacyTable::read(ip, name).context("cannot read iptables-legacy")?;
                if let Some(table) =
                    table.filter(|table| table.hooks().any(|(hook, _)| is_wanted(family, hook)))
                {
                    self.references.is_volatile = true;
                    ruleset.tables.push(legacy::translate(&table, name, family, &mut self.references)?);
                }
            }
        }
        Ok(ruleset)
    }

    /// Those of nftables, each with its chains and the families for which it is wanted.
    fn tables(&mut self, is_wanted: &dyn Fn(Family, Hook) -> bool) -> Result<Vec<WantedTable>> {
        let is_own =
            |name: &str| name.strip_prefix(OWN_TABLES).is_some_and(|rest| rest.parse::<u64>().is_ok());
        let mut tables = self.nftables.dump_tables().context("cannot list the nftables tables")?;
        tables.retain(|table| !table.is_dormant && (table.family != "inet" || !is_own(&table.name)));
        let all_chains = if tables.is_empty() { Vec::new() } else { self.nftables.chains()? };
        let mut wanted = Vec::new();
        for table in tables {
            let is_its = |chain: &&Chain| chain.family == table.family && chain.table == table.name;
            let chains = Vec::from_iter(all_chains.iter().filter(is_its).cloned());
            let hooks = || chains.iter().filter(|chain| !chain.is_nat).filter_map(|chain| chain.hook);
            let families = [(Family::V4, "ip"), (Family::V6, "ip6")].into_iter();
            let families =
                families.filter(|(_, word)| ["inet", word].contains(&table.family)).map(|(family, _)| family);
            let families =
                Vec::from_iter(families.filter(|&family| hooks().any(|hook| is_wanted(family, hook))));
            if !families.is_empty() {
                wanted.push((table, chains, families));
            }
        }
        Ok(wanted)
    }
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
