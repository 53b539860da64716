//! Parses a LabelSelector. The API server does not validate one that is part of a custom resource.

use selvedge_model::{
    policy::{Operator, Requirement, Selector},
    words::quoted,
};
use serde::Deserialize;
use serde_json::Value;

use super::LabelMap;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LabelSelector {
    match_labels: Option<LabelMap>,
    match_expressions: Option<Vec<Expression>>,
}

#[derive(Deserialize)]
struct Expression {
    key: String,
    operator: String,
    values: Option<Vec<String>>,
}

impl LabelSelector {
    pub fn parse(self) -> Result<Selector, String> {
        self.requirements().collect()
    }

    /// Leaves out every requirement that is invalid, so the result matches all that the selector may have been meant to.
    pub fn widest(selector: &Value) -> Selector {
        Self::deserialize(selector).unwrap_or_default().requirements().flatten().collect()
    }

    fn requirements(self) -> impl Iterator<Item = Result<Requirement, String>> {
        let labels = self.match_labels.into_iter().flatten();
        let labels = labels.map(|(key, value)| Ok(Requirement { key, operator: Operator::In(vec![value]) }));
        labels.chain(self.match_expressions.into_iter().flatten().map(Expression::parse))
    }
}

impl Expression {
    fn parse(self) -> Result<Requirement, String> {
        let Self { key, operator, values } = self;
        let operator = match (operator.as_str(), values.filter(|values| !values.is_empty())) {
            ("In", Some(values)) => Operator::In(values),
            ("NotIn", Some(values)) => Operator::NotIn(values),
            ("Exists", None) => Operator::Exists,
            ("DoesNotExist", None) => Operator::DoesNotExist,
            ("In" | "NotIn", None) => return Err(format!("the operator {operator} needs values")),
            ("Exists" | "DoesNotExist", Some(_)) => {
                return Err(format!("the operator {operator} takes no values"));
            }
            _ => {
                return Err(format!(
                    "{} is not an operator; use In, NotIn, Exists or DoesNotExist",
                    quoted(&operator)
                ));
            }
        };
        Ok(Requirement { key, operator })
    }
}
