from blockscale.progress import Observer
