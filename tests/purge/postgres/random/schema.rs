//! Makes a random schema with rows for three tenants. Table 0 is the tenant table, and a row's id
//! is its position plus one, so ids repeat from table to table.

use fastrand::Rng;

#[derive(Clone, PartialEq)]
pub enum Ownership {
    Column,
    /// The positions, among the table's own links, of those that its `via` rules use.
    Via(Vec<usize>),
    /// The referring table, and the position of the link among that table's links.
    ReferencedBy(usize, usize),
    Keep,
}

#[derive(Clone)]
pub struct Link {
    pub parent: usize,
    pub nullable: bool,
    /// The foreign key's clause from `ACTIONS`. None if there is no foreign key, and only the rule has the link.
    key: Option<&'static str>,
    pub set_null: bool,
}

pub struct Table {
    pub ownership: Ownership,
    pub links: Vec<Link>,
    composite: bool,
    partitioned: bool,
    has_trigger: bool,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub tenant: usize,
    /// The position of the row that each link points at.
    pub targets: Vec<Option<usize>>,
}

pub struct Schema {
    pub tables: Vec<Table>,
    /// If true, tenant 3 has over nine tenths of each table, and tenant 1 often has more rows than a batch.
    pub is_sparse: bool,
}

const ACTIONS: [&str; 5] =
    ["", "ON DELETE CASCADE", "ON DELETE RESTRICT", "DEFERRABLE INITIALLY DEFERRED", "ON DELETE SET NULL"];

fn link(random: &mut Rng, parent: usize) -> Link {
    let nullable = random.bool();
    Link { parent, nullable, key: Some(ACTIONS[random.usize(..4 + usize::from(nullable))]), set_null: false }
}

pub fn name(table: usize) -> String {
    if table == 0 { "workspaces".to_owned() } else { format!("t{table}") }
}

impl Schema {
    pub fn random(random: &mut Rng, is_sparse: bool) -> Self {
        let mut schema = Self { tables: Vec::new(), is_sparse };
        for _ in 0..random.usize(3..9) {
            schema.add_table(random);
        }
        let count = schema.tables.len();
        // Each further link makes a cycle more likely, and no table on a cycle is deleted with its parent.
        for _ in 0..random.usize(..=if is_sparse { 1 } else { count + 1 }) {
            let (child, parent) = (random.usize(..count), random.usize(..count));
            let mut extra = link(random, parent);
            let is_kept = |table: usize| schema.tables[table].ownership == Ownership::Keep;
            // Most kept tables that point at tenant data get a rule for it, or nearly all runs would block.
            extra.nullable |= is_kept(child);
            extra.set_null =
                extra.nullable && !is_kept(parent) && random.usize(..10) < if is_kept(child) { 8 } else { 3 };
            schema.tables[child].links.push(extra);
        }
        schema.fill(random);
        schema
    }

    fn add_table(&mut self, random: &mut Rng) {
        let at = self.tables.len();
        let owned: Vec<usize> = (0..at).filter(|table| self.tables[*table].ownership != Ownership::Keep).collect();
        let has_shared = self.tables.iter().any(|table| matches!(table.ownership, Ownership::ReferencedBy(..)));
        let link_to = |random: &mut Rng, parent| Link {
            key: link(random, parent).key.filter(|key| !key.contains("NULL") && random.usize(..4) > 0),
            ..link(random, parent)
        };
        let (ownership, links) = match random.usize(..10) {
            _ if at == 0 => (Ownership::Column, Vec::new()),
            0..=3 if self.is_sparse => {
                let parent = owned.iter().rfind(|table| self.tables[**table].ownership == Ownership::Column);
                (Ownership::Column, vec![Link { nullable: false, key: Some(""), ..link(random, *parent.unwrap()) }])
            }
            0..=3 => (Ownership::Column, Vec::new()),
            7 => (Ownership::Keep, Vec::new()),
            8 | 9 if !has_shared => {
                let referrer = owned[random.usize(..owned.len())];
                let link = link_to(random, at);
                self.tables[referrer].links.push(link);
                (Ownership::ReferencedBy(referrer, self.tables[referrer].links.len() - 1), Vec::new())
            }
            _ => {
                let parents: Vec<usize> =
                    (0..1 + random.usize(..3) / 2).map(|_| owned[random.usize(..owned.len())]).collect();
                (
                    Ownership::Via((0..parents.len()).collect()),
                    parents.into_iter().map(|parent| link_to(random, parent)).collect(),
                )
            }
        };
        let mut sometimes = || at > 0 && random.usize(..if self.is_sparse { 8 } else { 4 }) == 0;
        let (composite, partitioned, has_trigger) = (sometimes(), sometimes(), sometimes());
        self.tables.push(Table { ownership, links, composite, partitioned, has_trigger, rows: Vec::new() });
    }

    fn fill(&mut self, random: &mut Rng) {
        for (at, table) in self.tables.iter_mut().enumerate() {
            let mut rows_of = |tenant| match (at, tenant, self.is_sparse) {
                (0, ..) => 1,
                (_, 1, true) => random.usize(6..16),
                (_, 3, true) => random.usize(160..200),
                _ => random.usize(1..5),
            };
            let mut tenants: Vec<usize> = (1..=3).flat_map(|tenant| vec![tenant; rows_of(tenant)]).collect();
            if at > 0 {
                random.shuffle(&mut tenants);
            }
            table.rows = tenants.into_iter().map(|tenant| Row { tenant, targets: Vec::new() }).collect();
        }
        let crossing_percent = random.choice([0, 0, 2, 10]).unwrap();
        for at in 0..self.tables.len() {
            for link in self.tables[at].links.clone() {
                let parent = &self.tables[link.parent];
                let tenants: Vec<usize> = parent.rows.iter().map(|row| row.tenant).collect();
                let percent =
                    if matches!(parent.ownership, Ownership::ReferencedBy(..)) { 15 } else { crossing_percent };
                for row in &mut self.tables[at].rows {
                    let crosses = random.usize(..if self.is_sparse { 500 } else { 100 }) < percent;
                    let choices: Vec<usize> =
                        (0..tenants.len()).filter(|other| crosses || tenants[*other] == row.tenant).collect();
                    row.targets.push(random.choice(choices).filter(|_| !link.nullable || random.usize(..8) > 0));
                }
            }
        }
    }

    /// A link's columns, and the parent's that they refer to.
    fn columns(&self, number: usize, link: &Link) -> Vec<(String, &'static str)> {
        let second = self.tables[link.parent].composite.then(|| (format!("r{number}_part"), "part"));
        [(format!("r{number}"), "id")].into_iter().chain(second).collect()
    }

    pub fn sql(&self) -> String {
        let (mut tables, mut keys) = (String::new(), String::new());
        for (at, table) in self.tables.iter().enumerate() {
            let own = name(at);
            let mut columns = vec!["id int, part text, w bigint NOT NULL, name text, created_at date".to_owned()];
            let is_target = at == 0 || self.tables.iter().flat_map(|table| &table.links).any(|link| link.parent == at);
            columns
                .extend(is_target.then(|| format!("PRIMARY KEY (id{})", if table.composite { ", part" } else { "" })));
            for (number, link) in table.links.iter().enumerate() {
                let (from, to): (Vec<String>, Vec<&str>) = self.columns(number, link).into_iter().unzip();
                columns.extend(
                    from.iter()
                        .zip(["int8", "varchar(9)"])
                        .map(|(name, kind)| format!("{name} {kind}{}", if link.nullable { "" } else { " NOT NULL" })),
                );
                let key = |action| {
                    format!(
                        "ALTER TABLE {own} ADD FOREIGN KEY ({}) REFERENCES {} ({}) {action};\n",
                        from.join(", "),
                        name(link.parent),
                        to.join(", ")
                    )
                };
                keys.extend(link.key.map(key));
                // Most links get an index, without which rows are not deleted with their parents.
                if (table.rows.len() + number) % 4 > 0 {
                    keys += &format!("CREATE INDEX ON {own} ({});\n", from.join(", "));
                }
            }
            tables += &format!(
                "CREATE TABLE {own} ({}){};\n",
                columns.join(", "),
                if table.partitioned { " PARTITION BY HASH (id)" } else { "" }
            );
            tables.extend((0..2).filter(|_| table.partitioned).map(|n| {
                format!("CREATE TABLE {own}_{n} PARTITION OF {own} FOR VALUES WITH (MODULUS 2, REMAINDER {n});\n")
            }));
            let rows: Vec<String> =
                table.rows.iter().enumerate().map(|(position, row)| self.values(table, position, row)).collect();
            tables += &format!("INSERT INTO {own} VALUES {};\n", rows.join(", "));
            keys.extend(self.is_sparse.then(|| format!("CREATE INDEX ON {own} (w); ANALYZE {own};\n")));
            if self.has_tenant_key(at) {
                keys += &format!(
                    "ALTER TABLE {own} ADD FOREIGN KEY (w) REFERENCES workspaces {};\n",
                    ACTIONS[table.rows.len() % 4]
                );
            }
            keys.extend(table.has_trigger.then(|| {
                format!("CREATE TRIGGER t AFTER DELETE ON {own} FOR EACH ROW EXECUTE FUNCTION harness.wait();\n")
            }));
        }
        tables + &keys
    }

    fn values(&self, table: &Table, position: usize, row: &Row) -> String {
        let mut values = vec![format!("{0}, 'p{0}', {1}, NULL, NULL", position + 1, row.tenant)];
        for (link, target) in table.links.iter().zip(&row.targets) {
            let both = target
                .map_or(["NULL".to_owned(), "NULL".to_owned()], |at| [(at + 1).to_string(), format!("'p{}'", at + 1)]);
            values.extend(both.into_iter().take(1 + usize::from(self.tables[link.parent].composite)));
        }
        format!("({})", values.join(", "))
    }

    pub fn rules(&self) -> String {
        let on = |table: usize, number: usize| {
            let pairs = self.columns(number, &self.tables[table].links[number]).into_iter();
            format!("on = {{ {} }}", pairs.map(|(from, to)| format!("{from} = '{to}'")).collect::<Vec<_>>().join(", "))
        };
        let rule = |(at, table): (usize, &Table)| {
            let mut parts = match &table.ownership {
                Ownership::Column => vec![format!("column = '{}'", if at == 0 { "id" } else { "w" })],
                Ownership::Keep => vec!["keep = 'shared'".to_owned()],
                Ownership::Via(links) => {
                    links.iter().map(|n| format!("via = '{}', {}", name(table.links[*n].parent), on(at, *n))).collect()
                }
                Ownership::ReferencedBy(referrer, n) => {
                    vec![format!("referenced_by = '{}', {}", name(*referrer), on(*referrer, *n))]
                }
            };
            parts.extend(
                table
                    .links
                    .iter()
                    .enumerate()
                    .filter(|(_, link)| link.set_null)
                    .map(|(n, _)| format!("set_null = 'r{n}'")),
            );
            format!("{} = [{{ {} }}]\n", name(at), parts.join(" }, { "))
        };
        self.tables.iter().enumerate().map(rule).collect()
    }

    /// Each row as JSON: its position, then that of each link's target.
    pub fn select(&self, table: usize) -> String {
        let links: String = (0..self.tables[table].links.len()).map(|number| format!(", r{number} - 1")).collect();
        format!("SELECT json_build_array(id - 1{links})::text FROM {}", name(table))
    }

    /// Whether the table's tenant column has a foreign key.
    pub fn has_tenant_key(&self, at: usize) -> bool {
        at > 0 && self.tables[at].ownership == Ownership::Column && !self.tables[at].rows.len().is_multiple_of(3)
    }

    pub fn has_key(&self, table: usize, link: usize) -> bool {
        self.tables[table].links[link].key.is_some()
    }
}
