"""Held-out accuracy of `pipit train mlp`'s defaults beside scikit-learn's, on its bundled tables.

python -m benchmarks.tables
"""

import warnings
from collections import defaultdict

import numpy as np
import torch
from sklearn import datasets
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

from pipit_model.inputs.table_files import TablePart
from pipit_model.training.loop import train
from pipit_model.training.recipe import MLP
from pipit_model.training.table_data import read_table

PEERS = (
    LogisticRegression,
    LinearDiscriminantAnalysis,
    SVC,
    KNeighborsClassifier,
    MLPClassifier,
    RandomForestClassifier,
    HistGradientBoostingClassifier,
)


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    np.random.seed(0)
    for name in ("iris", "wine", "breast_cancer", "digits"):
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        x, y = frame.drop(columns="target").to_numpy(), frame["target"].to_numpy()
        right: dict[str, int] = defaultdict(int)
        for seen, held in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
            data = read_table(frame.iloc[seen].to_csv(index=False).encode(), "target", MLP)
            file = frame.iloc[held].to_csv(index=False).encode()
            rows = data.input.read_part(TablePart.read(file, data.input.names)).whole()
            winners = train(data, MLP).module(torch.from_numpy(rows)).argmax(1).numpy()
            right["Pipit"] += (np.array(data.labels, int)[winners] == y[held]).sum()
            for peer in PEERS:
                model = make_pipeline(StandardScaler(), peer()).fit(x[seen], y[seen])
                right[peer.__name__] += (model.predict(x[held]) == y[held]).sum()
        ours, best = right.pop("Pipit"), max(right, key=right.__getitem__)
        print(f"{name:14} Pipit {ours / len(y):.1%}, {best} {right[best] / len(y):.1%}", flush=True)


if __name__ == "__main__":
    main()
